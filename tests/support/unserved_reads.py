"""Makes a rank allow NIXL's reads, but not serve them while the file in $TEST_UNSERVED exists.

Pass `--worker-extension-cls tests.support.unserved_reads.Extension`, which imports this in each
rank. It takes UCX_TLS=tcp, since any other read needs nothing of its source.
"""

import os
from pathlib import Path

from kvrelay_worker.transports.nixl_agent import Agent

_progress = Agent.progress


def _progress_unless_told(agent):
    if not Path(os.environ["TEST_UNSERVED"]).exists():
        _progress(agent)


Agent.progress = _progress_unless_told


class Extension:
    pass
