"""vLLM and kvrelay accept the connector configurations that the pages on hardware give."""

import json
import re

import pytest
from vllm.config import KVTransferConfig

from kvrelay_worker.ascend.old_connectors import ASCEND_NAMES
from kvrelay_worker.handoff.configure import ROLES_BY_KV_ROLE, read_settings
from tests.support.tools import ROOT

DOCS = ROOT / "docs"


def configs(page):
    text = (DOCS / page).read_text()
    for found in re.findall(r"--kv-transfer-config[\s\\]+'(.*?)'", text, re.S):
        yield KVTransferConfig(**json.loads(found))
    for found in re.findall(r"= (KVTransferConfig\(.*\))", text):
        yield eval(found)


@pytest.mark.parametrize("kv_role", ["kv_producer", "kv_consumer"])
def test_each_old_ascend_connector_has_a_configuration_that_works(kv_role):
    found = list(configs("ascend.md"))
    assert {config.kv_connector for config in found} == set(ASCEND_NAMES)
    for config in found:
        role, extra = ROLES_BY_KV_ROLE[kv_role], config.kv_connector_extra_config
        settings, notes = read_settings(config.kv_connector, role, config.kv_port, extra, {})
        settings.check()
        assert not [note for note in notes if "ignored" in note]


def test_neuron_recipe_has_a_configuration_that_vllm_takes():
    assert [config.kv_connector for config in configs("neuron.md")] == ["NixlConnector"]
