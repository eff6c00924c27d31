"""`make fuzz`. Its arguments are libFuzzer's."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kvrelay_worker", "kvrelay"]):
    from tests.fuzz import frames

FOUND = Path(__file__).parent / "found"

with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(frames.seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    FOUND.mkdir(exist_ok=True)
    flags = [f"-artifact_prefix={FOUND}/", "-max_len=2048", corpus, str(FOUND)]
    atheris.Setup([*sys.argv, *flags], frames.Target())
    atheris.Fuzz()
