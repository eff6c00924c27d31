"""What Compose renders. test_images.py runs it."""

import click
import pytest

from kvrelay.cli.main import cli
from tests.support.compose import services_of

pytestmark = pytest.mark.slow


def test_services_get_only_their_settings_and_workers_have_time_to_finish():
    given = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "KVRELAY_ITL_SLO_MS": "50"}
    services = services_of("compose.yaml", "compose.gpu.yaml", PUBLISH_HOST="[::1]", **given)
    commands = (cli.get_command(click.Context(cli), n) for n in ("registry", "gateway", "worker"))
    known = {p.envvar for command in commands for p in command.params} | {"KVRELAY_VLLM_FLAGS"}
    passed = {name for service in services.values() for name in service.get("environment", ())}
    assert {name for name in passed if name.startswith("KVRELAY_")} <= known
    for name in "prefill", "decode":
        assert services[name]["environment"].items() > given.items()
        assert services[name]["stop_grace_period"] == "30m0s"
    assert [port["host_ip"] for port in services["gateway"]["ports"]] == ["::1", "::1"]
