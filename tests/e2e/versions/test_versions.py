"""The installed vLLM, and the oldest and the newest, which `make test-full` puts in `.venv`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import environment
from kvrelay.client_options import (
    CHAT_FIELDS,
    GENERATE_FIELDS,
    KEYWORDS,
    MESSAGE_KEYS,
    WITHOUT_EFFECT,
)
from tests.support.nested import run_nested
from tests.support.request_fields import request_fields
from tests.support.tools import ROOT


def run_with(version, *arguments):
    assert (ROOT / f".venv/vllm-{version}/vllm").is_dir(), "the installed vLLM would stand in"
    variables = environment(PYTHONPATH=f"{ROOT}/.venv/vllm-{version}")
    return run_nested([sys.executable, *arguments], variables)


@pytest.fixture(scope="module")
def reports():
    """What each of these programs finds in another vLLM. They run at once, as imports are slow."""
    asked = ("0.30", "vllm_surface"), ("0.36", "vllm_surface"), ("0.36", "request_fields")
    with ThreadPoolExecutor() as pool:
        return {
            (version, name): pool.submit(run_with, version, "-m", f"tests.support.{name}")
            for version, name in asked
        }


def test_every_name_and_signature_that_the_adapter_uses_is_in_the_installed_vllm():
    from tests.support.vllm_surface import problems

    assert list(problems()) == []


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.30", "0.36"])
def test_every_name_and_signature_that_the_adapter_uses_is_there(reports, version):
    run = reports[version, "vllm_surface"].result()
    found, *problems = run.stdout.rpartition("vLLM\n")[2].splitlines() or [run.stderr]
    assert found.startswith(f"{version}.0"), run.stderr
    assert problems == []


@pytest.mark.slow
def test_client_knows_exactly_the_fields_of_the_newest(reports):
    run = reports["0.36", "request_fields"].result()
    assert run.returncode == 0, run.stderr
    fields = json.loads(run.stdout.splitlines()[-1])
    assert unknown_to_the_client(fields) == set()
    assert GENERATE_FIELDS - set(fields["generate"]) == CHAT_FIELDS - set(fields["chat"]) == set()
    assert WITHOUT_EFFECT.keys() <= {*fields["generate"], *fields["chat"]}


def test_client_knows_every_field_of_the_installed_vllm():
    assert unknown_to_the_client(request_fields()) == set()


def unknown_to_the_client(fields):
    known = {kind: {*KEYWORDS[kind], *WITHOUT_EFFECT, "prompt"} for kind in KEYWORDS}
    known["message"] = MESSAGE_KEYS
    return {(kind, name) for kind in fields for name in fields[kind] if name not in known[kind]}


@pytest.mark.slow
def test_end_to_end_on_the_oldest():
    files = [f"serving/test_{name}.py" for name in ("same_answer", "faults", "migration")]
    files += ["serving/test_first_token.py", "handoffs/test_loans_and_moves.py"]
    pytest_flags = "-q", "-m", "not slow", "--first-cases"
    run = run_with("0.30", "-m", "pytest", *pytest_flags, *(f"tests/e2e/{f}" for f in files))
    assert run.returncode == 0, run.stdout[-20_000:]


def test_any_other_version_gets_a_warning():
    from kvrelay_worker.supported_vllm import warnings

    versions = "0.29.1", "0.30.0", "0.36.0rc1+cpu", "0.37.0", "1.0.0", "dev"
    assert [v for v in versions if not warnings(v)] == ["0.30.0", "0.36.0rc1+cpu"]
    assert "vLLM 0.37.0 is untested" in warnings("0.37.0")[0]


def test_vllm_that_is_too_old_to_import_is_named_with_the_one_to_install(tmp_path, random_llama):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text('__version__ = "0.23.0"')
    arguments = "worker", random_llama, "--role", "decode"
    run = run_nested(
        [sys.executable, "-m", "kvrelay", *map(str, arguments)],
        environment(PYTHONPATH=str(tmp_path)),
    )
    assert "vLLM 0.23.0 is untested" in run.stderr and "vllm-ascend 0.35" in run.stderr
    assert "Traceback" not in run.stderr
