"""What a service sets for its whole process."""

import os
import subprocess
import sys

import pytest

PRINTS_POLICIES = """
import os, sys, threading
from kvrelay.tasks import never_preempt

os.sched_setscheduler(0, int(sys.argv[1]), os.sched_param(0))
other = threading.Thread(target=threading.Event().wait, daemon=True)
other.start()
never_preempt()
print(os.sched_getscheduler(0), os.sched_getscheduler(other.native_id))
"""


@pytest.mark.parametrize(
    ("before", "after"), [(os.SCHED_OTHER, os.SCHED_BATCH), (os.SCHED_IDLE, os.SCHED_IDLE)]
)
def test_no_thread_preempts_unless_the_operator_has_chosen_a_policy(before, after):
    command = [sys.executable, "-c", PRINTS_POLICIES, str(before)]
    assert subprocess.check_output(command, text=True) == f"{after} {after}\n"
