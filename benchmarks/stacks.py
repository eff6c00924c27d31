"""Two ways to serve a model with two engines. Each starts in an ExitStack, and gives a Server.

Its `engines` are the two engines' processes: prefill's first, if they have roles.
"""

import contextlib
import json

from benchmarks.measure import PEERS_ENVIRONMENT, pin, start_router
from harness.fleet import Fleet, PlainServer
from harness.processes import free_port

NIXL = "NixlConnector with vllm-router"
# No step is cut short and no token held back, so that each hop's own cost shows.
LOOSE_GOALS = ["--ttft-slo-ms", 600_000, "--itl-slo-ms", 60_000]


def chunks_of(num_tokens):
    """vLLM's flags for that size of prefill chunk. It takes no more sequences than tokens."""
    return ["--max-num-batched-tokens", num_tokens, "--max-num-seqs", min(num_tokens, 128)]


def one_core_each(server):
    for core, engine in enumerate(server.engines):
        pin(engine, core)
    return server


def start_kvrelay(stack, folder, model, prefill_flags, decode_flags, own_flags=()):
    fleet = stack.enter_context(contextlib.closing(Fleet(folder)))
    roles = {"prefill": prefill_flags, "decode": decode_flags}
    own_flags = [*LOOSE_GOALS, *own_flags]
    fleet.engines = [fleet.add_worker(role, model, own_flags, roles[role]) for role in roles]
    fleet.wait_for(*roles)
    return fleet


def start_nixl(stack, folder, model, prefill_flags, decode_flags):
    servers = []
    for role, flags in ("kv_producer", prefill_flags), ("kv_consumer", decode_flags):
        config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        # Its default of four more threads only takes turns on two cores.
        config["kv_connector_extra_config"] = {"num_threads": 0}
        own = ["--kv-transfer-config", json.dumps(config)]
        own += ["--worker-extension-cls", "benchmarks.quiet_nixl.Extension"]
        variables = PEERS_ENVIRONMENT | {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        server = PlainServer(model, folder, [*flags, *own], **variables)
        servers.append(stack.enter_context(contextlib.closing(server)))
    prefill, decode = (server.wait_until_ready().url for server in servers)
    roles = "--prefill", prefill, "--decode", decode
    router = start_router(stack, folder, "--vllm-pd-disaggregation", *roles)
    router.engines = [server.process for server in servers]
    router.prefill, router.decode = servers
    return router


def tokens_that_nixl_moved(router):
    lines = router.decode.http.get("/metrics").text.splitlines()
    (hits,) = (line for line in lines if line.startswith("vllm:external_prefix_cache_hits_total"))
    return float(hits.split()[-1])


def assert_nixl_moved_kv(router):
    assert tokens_that_nixl_moved(router), "NixlConnector's decode engine computed its prompts"
