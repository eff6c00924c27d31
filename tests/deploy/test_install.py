"""The package, installed in an empty environment outside the checkout."""

import contextlib
import json
import sys
import tomllib
import zipfile

import pytest
import yaml

from harness.processes import Process, eventually, free_port
from tests.support.tools import ROOT, run

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def build_wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {file.filename: file.CRC for file in archive.infolist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


def test_chart_changelog_and_docs_name_the_packages_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/kvrelay/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
    assert f"\n## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert f"kvrelay-{VERSION}.tgz" in (ROOT / "docs/deployment.md").read_text()


@pytest.mark.slow
def test_git_url_gives_the_wheels_own_files(wheel, tmp_path):
    # A repository of its own, so that what is not yet committed counts too.
    repository = tmp_path / "kvrelay.git"
    run("git", "init", "--bare", repository)
    git = "git", "--git-dir", repository, "--work-tree", ROOT
    run(*git, "add", ".", cwd=ROOT)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    run(*git, *author, "commit", "--no-gpg-sign", "--message", "All")
    assert contents(build_wheel(f"git+{repository.as_uri()}", tmp_path)) == contents(wheel)


@pytest.mark.slow
def test_wheel_runs_a_registry_a_gateway_and_a_client_without_torch(wheel, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, kvrelay = (tmp_path / "venv/bin" / name for name in ("python", "kvrelay"))
    run(python, "-m", "pip", "install", "--no-compile", wheel)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/kvrelay")
    assert (package / "py.typed").exists() and (
        package / "protos/kvrelay/v1/gateway.proto"
    ).exists()
    assert not list(package.parent.glob("torch*"))
    assert run(kvrelay, "--version") == f"kvrelay, version {VERSION}\n"
    registry, port, grpc_port = f"127.0.0.1:{free_port()}", free_port(), free_port()
    commands = (
        ["registry", "--listen", registry],
        ["gateway", "--registry", registry, "--port", port, "--grpc-port", grpc_port],
    )
    with contextlib.ExitStack() as stack:
        for command in commands:
            stack.enter_context(contextlib.closing(Process([kvrelay, *command], tmp_path / "log")))
        eventually(
            lambda: json.loads(run(kvrelay, "status", "--json", "--port", port))[
                "registry_reachable"
            ],
            60,
        )
        code = f"import kvrelay; print(kvrelay.Client('127.0.0.1:{grpc_port}').models())"
        assert run(python, "-c", code, cwd=tmp_path) == "[]\n"
