"""kvrelay's vLLM plugin, which runs in every vLLM process of its environment."""

import os
import subprocess
import sys

import pytest

from harness.processes import environment

pytestmark = pytest.mark.slow

OTHER_PLUGIN = """
def register():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("AscendHcclConnector", "decimal", "Decimal")
"""
PROGRAM = """
import sys
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory as factory
from kvrelay_worker.engine import plugin
import other_plugin

factory.register_connector("AscendSimpleConnector", "fractions", "Fraction")
before = dict(vars(factory))
plugin.register()
plugin.register()
other_plugin.register()
assert dict(vars(factory)) == before, "it patched vLLM"
assert "kvrelay_worker.engine.connector" not in sys.modules
names = "KVRelayConnector LLMDataDistCMgrConnector AscendSimpleConnector AscendHcclConnector"
print(*(factory.get_connector_class_by_name(name).__name__ for name in names.split()))
"""


def test_plugin_only_adds_names_and_none_that_another_package_has(tmp_path):
    (tmp_path / "other_plugin.py").write_text(OTHER_PLUGIN)
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\no = other_plugin:register\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command, variables = [sys.executable, "-c", PROGRAM], environment(PYTHONPATH=path)
    run = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert run.stdout.endswith("KVRelayConnector KVRelayConnector Fraction Decimal\n"), run.stderr
