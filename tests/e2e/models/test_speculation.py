"""A drafter's KV moves with the model's, so decode's drafts are as good as a plain engine's."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.fleet import Server
from harness.models import MLA_FLAGS, story
from harness.processes import eventually
from tests.support import drafters
from tests.support.handoffs import assert_handed_off

pytestmark = pytest.mark.slow

FAMILIES = pytest.mark.parametrize(
    "save",
    [drafters.save_llama_with_eagle3, drafters.save_deepseek_with_mtp],
    ids=["eagle3", "mtp"],
)


def drafts_of(server):
    """How many tokens it has drafted, and how many of those it accepted."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return [values[f"vllm:spec_decode_num_{n}_tokens_total"] for n in ("draft", "accepted")]


@FAMILIES
def test_drafts_are_a_plain_engines_even_from_a_prefill_of_other_depth_and_ranks(
    start, tmp_path, save
):
    model, config = save(tmp_path)
    prefill = [*drafters.flags(config, 1), "--tensor-parallel-size", 2]
    workers = {"prefill": ([], prefill), "decode": ([], [])}
    fleet, plain = start(model, workers, [*drafters.flags(config, 2), *MLA_FLAGS])
    for skip, num_tokens in enumerate([33, 90, 150]):
        assert_handed_off(fleet, plain, story(num_tokens, skip), also_streamed=False, max_tokens=40)
    drafted, accepted = drafts_of(plain)
    assert 0.1 * drafted < accepted < 0.9 * drafted
    decode = Server(int(fleet.workers()["decode"]["metrics_endpoint"].rpartition(":")[2]))
    # vLLM pads the first step after each of the three pulls with two drafts that it then rejects.
    eventually(lambda: drafts_of(decode) == [drafted + 3 * 2, accepted])
    assert_handed_off(fleet, plain, story(70, 9))


@FAMILIES
def test_drafter_on_decode_only(start, tmp_path, save):
    model, config = save(tmp_path)
    workers = {"prefill": ([], []), "decode": ([], drafters.flags(config, 2))}
    fleet, plain = start(model, workers, MLA_FLAGS)
    for skip, num_tokens in enumerate([33, 150]):
        assert_handed_off(fleet, plain, story(num_tokens, skip), max_tokens=40)
