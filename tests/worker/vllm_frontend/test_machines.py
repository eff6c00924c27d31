"""What each machine's vLLM flags make of its worker. No engine starts."""

import os
import shlex

import pytest

from kvrelay.errors import SetupError
from kvrelay_worker.settings import ConnectorSettings
from kvrelay_worker.vllm_frontend import launch

TOKEN = "the-token-of-this-fleet"
TWO_NODES = "-tp 2 --nnodes 2 --master-addr leader"


@pytest.fixture
def prepared(monkeypatch):
    def prepare(flags, worker_id="w"):
        monkeypatch.setattr(os, "environ", {"KVRELAY_CLUSTER_TOKEN": TOKEN})
        args = launch.parse_flags("model", shlex.split(flags))
        settings = ConnectorSettings(registry="r:1", worker_id=worker_id, advertise_host="own")
        launch.prepare_engine(args, "decode", settings)
        return args

    return prepare


@pytest.mark.parametrize(
    ("flags", "is_follower", "is_hybrid", "host"),
    [
        ("", False, False, "127.0.0.1"),
        ("-dp 2 -dpl 2", False, False, "127.0.0.1"),
        (TWO_NODES, False, False, "own"),
        (f"{TWO_NODES} --node-rank 1 --headless", True, False, "own"),
        ("-dp 2 --data-parallel-rank 1", False, False, "own"),
        ("-dp 4 -dpl 2", False, True, "own"),
        ("-dp 4 -dpl 2 --data-parallel-start-rank 2 --headless", False, True, "own"),
        ("-dp 4 -dpl 2 --data-parallel-multi-port-external-lb", False, True, "own"),
        ("-dp 2 --nnodes 2 --node-rank 1 --headless", False, True, "own"),
        ("-dp 2 -tp 2 --nnodes 4 --node-rank 3 --headless", True, False, "own"),
    ],
)
def test_only_an_engines_further_machines_lack_a_front_end(
    prepared, flags, is_follower, is_hybrid, host
):
    args = prepared(flags)
    assert (args.headless, args.data_parallel_hybrid_lb) == (is_follower, is_hybrid)
    assert os.environ["VLLM_HOST_IP"] == host
    assert TOKEN not in repr(args)


def test_machines_of_one_engine_draw_alike_and_unlike_any_other(prepared):
    leader, follower = (prepared(f"{TWO_NODES} --node-rank {n}", f"w{n}").seed for n in range(2))
    assert leader == follower != prepared(f"{TWO_NODES} --master-addr another").seed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--headless", "--headless needs --nnodes"),
        ("-dp 2 -dpl 0", "--data-parallel-size-local 0"),
        ("-dp 2 --data-parallel-backend ray", "--data-parallel-backend ray"),
    ],
)
def test_form_with_no_worker_in_it_is_refused(prepared, flags, cause):
    with pytest.raises(SetupError, match=cause):
        prepared(flags)


def test_offloading_size_does_not_overwrite_our_connector(prepared):
    args = prepared("--kv-offloading-size 4")
    ours, tier = args.kv_transfer_config.kv_connector_extra_config["connectors"]
    assert (args.kv_offloading_size, tier["kv_connector"]) == (None, "OffloadingConnector")
    assert ours["kv_connector_extra_config"]["tier_gib"] == 4
