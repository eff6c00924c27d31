"""Workers pair only if they loaded the same weights, and their cached bytes mean the same."""

import contextlib
import dataclasses
import shutil

import pytest
from safetensors.torch import load_file, save_file
from vllm.v1 import kv_cache_interface

from harness import models
from harness.fleet import Fleet
from harness.models import story
from tests.support import cache_fields
from tests.support.answers import text_of
from tests.support.bfloat16 import BFLOAT16
from tests.support.handoffs import assert_handed_off

# It patches whatever imports it, so only ranks do.
DOUBLE, SOURCE = "tests.doubles.other_weights", "TEST_WEIGHTS"


@pytest.fixture
def own_fleet(tmp_path):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        yield fleet


@pytest.fixture
def tuned(tmp_path, random_llama):
    """A file of other weights for the same model."""
    weights = load_file(random_llama / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, tmp_path / "tuned", {"format": "pt"})
    return tmp_path / "tuned"


def unpaired(fleet):
    return {(*p["prefill"], *p["decode"], p["field"]) for p in fleet.document()["unpaired"]}


def test_checkpoint_that_is_replaced_during_start_up_does_not_pair(
    own_fleet, tmp_path, random_llama, tuned
):
    model = shutil.copytree(random_llama, tmp_path / "model")
    replacing = ["--worker-extension-cls", f"{DOUBLE}.ReplacedAfterLoading"]
    own_fleet.add_worker("prefill", model, vllm_flags=replacing, **{SOURCE: str(tuned)})
    own_fleet.processes["prefill"].wait_until(lambda: not tuned.exists())
    own_fleet.add_worker("decode", model)
    own_fleet.wait_for("prefill", "decode")
    assert unpaired(own_fleet) == {("prefill", "decode", "identity.weights")}


@pytest.mark.slow
@pytest.mark.parametrize(("load_format", "ranks"), [("from_elsewhere", 2), ("in_place", 1)])
def test_weights_from_no_local_file_pair_by_their_content(
    own_fleet, random_llama, plain_llama, tuned, load_format, ranks
):
    flags = ["--worker-extension-cls", f"{DOUBLE}.Loaded", "--load-format", load_format]
    same = random_llama / "model.safetensors"
    for name, source, size in (
        ("prefill", same, ranks),
        ("prefill-2", tuned, 1),
        ("decode", same, 1),
    ):
        own = [*flags, "--tensor-parallel-size", size]
        own_fleet.add_worker(name, random_llama, vllm_flags=own, **{SOURCE: str(source)})
    own_fleet.wait_for("prefill", "prefill-2", "decode")
    assert unpaired(own_fleet) == {("prefill-2", "decode", "identity.weights")}
    assert_handed_off(own_fleet, plain_llama, story(70))


@pytest.mark.slow
def test_wrong_kv_shows_in_the_answer(own_fleet, random_llama, plain_llama):
    """So the comparisons of the other handoff tests can fail."""
    spoiling = ["--worker-extension-cls", f"{DOUBLE}.SpoiledAfterLoading"]
    own_fleet.add_worker("prefill", random_llama, vllm_flags=spoiling)
    own_fleet.add_worker("decode", random_llama)
    own_fleet.wait_for("prefill", "decode")
    with own_fleet.counting(pulls=1):
        answer = own_fleet.complete(story(60), max_tokens=16)
    assert text_of(answer) != text_of(plain_llama.complete(story(60), max_tokens=16))


@pytest.mark.slow
def test_hybrids_whose_states_differ_in_type_or_order_do_not_pair(own_fleet, tmp_path):
    model = models.save_random_hybrid(tmp_path / "model")
    state = [*BFLOAT16, "--no-enable-prefix-caching", "--mamba-ssm-cache-dtype"]
    own_fleet.add_worker("decode", model, vllm_flags=[*state, "bfloat16"])
    own_fleet.add_worker("prefill-type", model, vllm_flags=[*state, "float16"])
    order = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    own_fleet.add_worker("prefill-order", model, vllm_flags=[*state, "bfloat16"], **order)
    own_fleet.wait_for("decode", "prefill-type", "prefill-order")
    assert unpaired(own_fleet) == {
        ("prefill-type", "decode", "layout.meaning.dtypes"),
        ("prefill-order", "decode", "layout.meaning.VLLM_SSM_CONV_STATE_LAYOUT"),
    }
    problems = " ".join(own_fleet.document()["models"][0]["problems"])
    assert "which is DS on prefill and SD on decode" in problems
    with own_fleet.counting(no_compatible_prefill_worker=1):
        assert text_of(own_fleet.complete(story(70)))


def test_field_that_a_new_vllm_adds_is_noticed(monkeypatch):
    assert cache_fields.problems() == []
    base = kv_cache_interface.FullAttentionSpec
    newer = dataclasses.make_dataclass(
        "Newer", [("rotated", bool, False)], bases=(base,), frozen=True
    )
    newer.__module__ = base.__module__
    monkeypatch.setattr(kv_cache_interface, "Newer", newer, raising=False)
    assert cache_fields.problems() == ["Newer.rotated is neither compared nor listed as harmless"]
