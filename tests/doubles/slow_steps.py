"""Makes a tiny model's steps as slow as a real one's, while a file exists.

So a request is still running when a test moves it, and ends quickly once the file is gone.
"""

import contextlib
import os
import time
from pathlib import Path

FLAGS = ["--worker-extension-cls", f"{__name__}.Loaded"]
VARIABLE = "TEST_SLOW_FILE"
_STEP_S = 0.1


class Loaded:
    """Naming this makes each rank import the module."""


def _patch():
    from vllm.v1.worker.cpu_worker import CPUWorker

    execute = CPUWorker.execute_model

    def slowly(self, step):
        if step.total_num_scheduled_tokens and Path(os.environ[VARIABLE]).exists():
            time.sleep(_STEP_S)
        return execute(self, step)

    CPUWorker.execute_model = slowly


@contextlib.contextmanager
def slowed(path):
    path.touch()
    try:
        yield
    finally:
        path.unlink()


if VARIABLE in os.environ:
    _patch()
