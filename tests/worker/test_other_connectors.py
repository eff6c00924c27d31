import pytest

from kvrelay.errors import SetupError
from kvrelay_worker.other_connectors import combine, offloading_connector, tier_bytes


def connector(name, role="kv_both", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


def multi(*children, **extra):
    return connector("MultiConnector", connectors=list(children), **extra)


OURS = connector("KVRelayConnector", "kv_consumer", worker_id="w")
OURS |= {"kv_load_failure_policy": "fail"}
NIXL, STORE = connector("NixlConnector"), connector("AscendStoreConnector", "kv_consumer")


@pytest.mark.parametrize(
    "theirs",
    [
        NIXL,
        connector("OnesOwn", kvrelay_treat_as="handoff"),
        connector("MooncakeConnectorV2"),
        connector("MooncakePullConnector"),
        connector("LMCacheConnectorV1", "kv_consumer"),
    ],
)
def test_handoff_connector_is_replaced(theirs):
    for given in theirs, multi(theirs):
        assert combine(OURS, [given]) == (OURS, [theirs["kv_connector"]])


@pytest.mark.parametrize(
    "kept", [STORE, connector("LMCacheConnectorV1"), connector("OnesOwn", kvrelay_treat_as="cache")]
)
def test_cache_runs_after_ours_and_a_failed_load_stays_a_failure(kept):
    given = multi(kept | {"engine_id": "1"}, NIXL) | {"kv_load_failure_policy": "recompute"}
    combined, replaced = combine(OURS, [given])
    assert combined["kv_connector_extra_config"] == {"connectors": [OURS, kept]}
    assert (combined["kv_role"], combined["kv_load_failure_policy"]) == ("kv_consumer", "fail")
    assert replaced == ["NixlConnector"]


def test_of_a_replaced_connectors_settings_only_what_vllm_ascend_needs_is_kept():
    needed = {
        "dspark_aux_hidden_state_layer_ids": [1, 2],
        "ascend_local_comm_res_path": "/etc/hixlep",
    }
    combined, _ = combine(
        OURS, [connector("MooncakeConnectorV1", prefill={"tp_size": 8}, **needed)]
    )
    assert combined["kv_connector_extra_config"] == needed | {"worker_id": "w"}


def test_offloading_size_becomes_a_child_of_that_capacity():
    tier = offloading_connector("native", 1.5, is_simple=False)
    (_, child) = combine(OURS, [tier])[0]["kv_connector_extra_config"]["connectors"]
    assert child["kv_connector"] == "OffloadingConnector"
    assert tier_bytes([multi(NIXL, tier)]) == 3 << 29


@pytest.mark.parametrize(
    ("extra", "cause"),
    [({}, "does not know OnesOwn"), ({"kvrelay_treat_as": "tier"}, "not 'tier'")],
)
def test_unknown_connector_is_not_taken_for_a_cache(extra, cause):
    with pytest.raises(SetupError, match=cause):
        combine(OURS, [multi(NIXL, connector("OnesOwn", **extra))])
