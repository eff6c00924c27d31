"""The connector in vLLM's offline `LLM`."""

import ast
import contextlib
import re
import sys

from harness.processes import EngineProcess, free_port
from tests.support.answers import text_of
from tests.support.tools import ROOT

EXAMPLE = ROOT / "examples/offline_handoff.py"


def test_example_pulls_by_content_and_lets_the_rest_expire(tmp_path, plain):
    command = [sys.executable, EXAMPLE, "--dtype", "float32", "--kv-port", free_port()]
    with contextlib.closing(EngineProcess(command, tmp_path / "example.log")) as example:
        assert example.popen.wait(240) == 0, example.log()
    log = example.log()
    answers = re.findall(r"^('.*') -> (.*) \((\d+) of (\d+) tokens pulled\)$", log, re.MULTILINE)
    for prompt, text, _, _ in answers:
        assert ast.literal_eval(text) == text_of(plain.complete(ast.literal_eval(prompt)))
    computed = [int(total) - int(pulled) for _, _, pulled, total in answers]
    assert computed == [1, 1, int(answers[2][3])]
    assert "2 handoffs were pulled, the others have expired, and no block is pinned." in log
    assert log.count("expired before it was pulled") == 2
    assert "Traceback" not in log
