"""The three images, built from their Dockerfiles by buildah, with no daemon and no network."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.tools import ROOT, run, tool

_BASE, _WHEELS = ((ROOT / ".venv" / name).resolve() for name in ("base-image", "image-wheels"))
# The worker's base has vLLM, as a GPU's does. It is this environment's, and is mounted.
_ENGINE = f"--volume={Path(sys.prefix).resolve()}:/engine:ro"
_ENGINE_PACKAGES = "/engine" / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
PACKAGES = f"/usr/local/lib/python{sysconfig.get_python_version()}/site-packages"


class Images:
    def __init__(self, folder):
        if os.geteuid() != 0:
            pytest.skip("the images' tests need root")
        if not (any(_BASE.glob(f"overlay/*/diff{PACKAGES}")) and _WHEELS.exists()):
            pytest.skip("the images have no base with this version of Python")
        self._folder = folder
        self._buildah = [tool("buildah"), f"--root={folder}/root", f"--runroot={folder}/run"]
        self._buildah += ["--storage-driver=overlay", f"--storage-opt=overlay.imagestore={_BASE}"]

    def build(self):
        base = self._call("from", "--pull-never", "python-base")
        (self._folder / "engine.pth").write_text(f"{_ENGINE_PACKAGES}\n")
        self._call("add", "--chmod=644", base, self._folder / "engine.pth", f"{PACKAGES}/")
        self._call("commit", "--format=docker", "--rm", base, "engine-base")
        for name in "registry", "gateway":
            self._build(name, "--from=python-base")
        self._build("worker", "--build-arg=BASE=engine-base", "--build-arg=EXTRAS=nixl", _ENGINE)
        return self

    def config(self, image):
        return json.loads(self._call("inspect", "--type=image", image))["Docker"]["config"]

    def command(self, image, *words, flags=()):
        """For a new container. Run it in a mount namespace, and it leaves nothing mounted."""
        container = self._call("from", "--pull-never", image)
        flags = ["--isolation=chroot", *[_ENGINE] * (image == "worker"), *flags]
        return [*self._buildah, "run", *flags, container, "--", *words]

    def run(self, image, *words, flags=()):
        return _apart(self.command(image, *words, flags=flags))

    def close(self):
        shutil.rmtree(self._folder)

    def _build(self, name, *flags):
        flags += "--isolation=chroot", "--format=docker", "--pull-never", f"--tag={name}"
        file = f"--file={ROOT}/services/{name}/Dockerfile"
        self._call("build", *flags, f"--volume={_WHEELS}:/wheels:ro", file, ROOT)

    def _call(self, *words):
        return _apart([*self._buildah, *words]).strip()


def _apart(command):
    flags = "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
    return run(tool("unshare"), *flags, *command, timeout=400)
