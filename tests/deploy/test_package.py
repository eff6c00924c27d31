"""`make package`, with the real helm. test_images.py builds the Dockerfiles themselves."""

import os
import re
from pathlib import Path

import pytest

from tests.deploy.test_helm import TOKEN
from tests.support.tools import ROOT, run, tool

pytestmark = pytest.mark.slow


def package(folder, *variables):
    """Returns the builder's calls."""
    builder = folder / "builder"
    builder.write_text(f'#!/bin/sh\necho "$@" >>{folder}/calls\n')
    builder.chmod(0o755)
    env = {"PATH": f"{Path(tool('helm')).parent}:{os.environ['PATH']}"}
    run(
        "make",
        "-C",
        ROOT,
        "package",
        f"BUILDER={builder}",
        f"OUT_DIR={folder}",
        *variables,
        env=env,
    )
    return (folder / "calls").read_text().splitlines()


def test_packaged_chart_runs_the_images_that_were_built(tmp_path):
    calls = package(tmp_path, "REGISTRY=localhost:1/team/", "TAG=1.10", "BASE=base", "EXTRAS=nixl")
    built = dict(
        re.search(r"^build .*--file (\S+) --tag (\S+) \.$", call).groups() for call in calls
    )
    assert built == {
        f"services/{name}/Dockerfile": f"localhost:1/team/kvrelay-{name}:1.10"
        for name in ("registry", "gateway", "worker")
    }
    assert ["BASE=base --build-arg EXTRAS=nixl" in call for call in calls] == [False, False, True]
    (chart,) = tmp_path.glob("*.tgz")
    text = run(tool("helm"), "template", "r", chart, *TOKEN)
    assert set(re.findall(r'image: "(.*kvrelay.*)"', text)) == set(built.values())


@pytest.mark.parametrize("mistake", ["REGISTRY=", "REGISTRY=oci://localhost", "TAG=a/b", "PUSH=no"])
def test_mistake_stops_it_before_any_build(tmp_path, mistake):
    with pytest.raises(AssertionError, match=rf"\n[^\n]*{mistake.split('=')[0]}"):
        package(tmp_path, "REGISTRY=localhost:1", mistake)
    assert not (tmp_path / "calls").exists()
