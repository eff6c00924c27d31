"""Two stock vLLM servers with the connector, behind the real vllm-router."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from harness.fleet import MARKER, Gateway, PlainServer
from harness.meddler import MEDDLER_HOST, Meddler
from harness.models import story
from harness.processes import Process, free_port
from kvrelay.cli.source import read_registry
from kvrelay.fleet.document import fleet_document
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from tests.support.answers import assert_same, joined

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the weather like in Paris?"}]
# An Ascend connector's setting that is now needless, and a lease that no test waits out.
PRODUCER_EXTRA = {"proxy_ip": "127.0.0.1", "pin_lease_seconds": 300, "advertise_host": MEDDLER_HOST}


class Stack(Gateway):
    """The router, with the embedded registry in the place of /fleet."""

    def __init__(self, stack, model, folder):
        super().__init__(free_port())
        self._registry = Address("127.0.0.1", free_port())

        def start(name, role, **config):
            config |= {"kv_connector": name, "kv_role": role, "kv_port": self._registry.port}
            server = PlainServer(model, folder, ["--kv-transfer-config", json.dumps(config)])
            return stack.enter_context(contextlib.closing(server))

        ports = {"owner_port": free_port(), "data_port": free_port()}
        _, self.meddler = (
            stack.enter_context(contextlib.closing(Meddler(p))) for p in ports.values()
        )
        extra = PRODUCER_EXTRA | ports | {"transport": "tcp"}
        self.prefill = start(
            "AscendSimpleConnector", "kv_producer", kv_connector_extra_config=extra
        )
        self.decode = start("KVRelayConnector", "kv_consumer", kv_load_failure_policy="recompute")
        urls = [server.wait_until_ready().url for server in (self.prefill, self.decode)]
        command = [Path(sys.executable).parent / "vllm-router", "--vllm-pd-disaggregation"]
        command += ["--prefill", urls[0], "--decode", urls[1], "--host", "127.0.0.1"]
        command += ["--port", self.port, "--prometheus-host", "127.0.0.1"]
        command += ["--prometheus-port", free_port()]
        router = stack.enter_context(contextlib.closing(Process(command, folder / "router.log")))
        router.wait_until(lambda: self.answers("/health") and len(self.workers()) == 2)

    def document(self):
        return fleet_document(*read_registry([self._registry], rpc.OPEN))

    def send_marker(self, worker):
        assert self.decode.http.post("/v1/completions", json=MARKER).status_code == 200

    def handle_for(self, prompt, **options):
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        answer = self.prefill.complete(prompt, max_tokens=1, kv_transfer_params=params, **options)
        return answer["kv_transfer_params"]


@pytest.fixture(scope="module")
def router(tmp_path_factory, random_llama, _starting_plain_llama):
    with contextlib.ExitStack() as stack:
        yield Stack(stack, random_llama, tmp_path_factory.mktemp("router"))


def test_old_name_says_what_it_does_with_no_npu(router):
    log = router.prefill.process.log()
    assert "blocks move over the tcp transport, as there is no NPU" in log
    assert "proxy_ip is not needed" in log


def test_completion_and_chat(router, plain_llama, salt):
    options = {"cache_salt": salt, "stream": True, "stream_options": {"include_usage": True}}
    with router.counting(pulls=2, pulled_blocks=3 + 2):
        answer = router.complete(story(70), cache_salt=salt)
        chunks = router.chat(QUESTION, **options)
    assert_same(answer, plain_llama.complete(story(70), cache_salt=salt))
    assert_same(joined(chunks)["choices"], joined(plain_llama.chat(QUESTION, **options))["choices"])


def test_each_prompt_of_a_batch_gets_its_own_kv(router, plain_llama, salt):
    prompts = [story(70), story(5, 1), story(33, 2)]
    with router.counting(pulls=3, pulled_blocks=5):
        answer = router.complete(prompts, cache_salt=salt)
    assert_same(answer["choices"], plain_llama.complete(prompts, cache_salt=salt)["choices"])


def test_several_choices_strand_no_blocks(router, plain_llama, salt):
    options = {"n": 3, "temperature": 1.0, "seed": 7, "cache_salt": salt}
    with router.counting(pulls=1):
        answer = router.complete(story(40), **options)
    assert_same(answer["choices"], plain_llama.complete(story(40), **options)["choices"])


def test_handle_that_is_spent_or_another_prompts_never_yields_wrong_text(router, plain_llama, salt):
    def decode(prompt):
        answer = router.decode.complete(prompt, cache_salt=salt, kv_transfer_params=handle)
        assert_same(answer["choices"], plain_llama.complete(prompt, cache_salt=salt)["choices"])

    with router.counting(identity_mismatch=1, pulls=1):
        handle = router.handle_for(story(40), cache_salt=salt)
        decode(story(40, 1))
        decode(story(40))
    with router.counting(claim_failed=2, not_prefilled=1):
        decode(story(40))
        decode(story(40, 2))
        handle = None
        decode(story(40, 2))


def test_request_that_decode_rejects_releases_its_blocks_at_once(router, salt):
    with router.counting():
        body = {
            "prompt": story(600),
            "kv_transfer_params": router.handle_for(story(40), cache_salt=salt),
        }
        assert router.decode.http.post("/v1/completions", json=body).status_code == 400


def test_cut_pull_is_recomputed(router, plain_llama, salt):
    with router.counting(pull_failed=1), router.meddler.fault("cut"):
        answer = router.complete(story(70), cache_salt=salt)
    assert_same(answer["choices"], plain_llama.complete(story(70), cache_salt=salt)["choices"])


def test_parameters_meant_for_the_other_role_harm_nothing(router, plain_llama, salt):
    expected = plain_llama.complete(story(40), cache_salt=salt)["choices"]
    with router.counting(not_prefilled=1):
        for server, flag in (
            (router.decode, "do_remote_decode"),
            (router.prefill, "do_remote_prefill"),
        ):
            answer = server.complete(story(40), cache_salt=salt, kv_transfer_params={flag: True})
            assert_same(answer["choices"], expected)


def test_prompt_logprobs_pin_nothing(router, salt):
    with router.counting(prompt_logprobs=1):
        router.complete(story(40), cache_salt=salt, prompt_logprobs=1)
