"""Other models and engine settings: each must move blocks and give one plain server's answer."""

import contextlib
import json
import shutil

import pytest
import torch

from harness import models
from harness.fleet import Fleet, PlainServer
from harness.models import story
from harness.processes import eventually, run_kvrelay
from tests.support.answers import text_of
from tests.support.handoffs import assert_answer_depends_on_pulled_tokens, assert_handed_off

pytestmark = pytest.mark.slow

QUICK = pytest.mark.quick
TWO_RANKS = ["--tensor-parallel-size", 2]


@pytest.mark.parametrize(
    "shape", [pytest.param("dense", marks=QUICK), "one KV head", pytest.param("MLA", marks=QUICK)]
)
def test_unequal_tensor_parallelism(start, tmp_path, random_llama, salt, shape):
    save = {
        "one KV head": models.save_random_llama_with_one_kv_head,
        "MLA": models.save_random_deepseek,
    }
    model = save[shape](tmp_path / "model") if shape in save else random_llama
    # The transports keep the two pairs apart.
    one_way, other_way = ["--transport", "local"], ["--transport", "nixl"]
    other = ["--served-model-name", "other"]
    workers = {
        "prefill-2": (one_way, TWO_RANKS),
        "decode-1": (one_way, []),
        "prefill-1": (other_way, other),
        "decode-2": (other_way, [*other, *TWO_RANKS]),
    }
    fleet, plain = start(model, workers, models.MLA_FLAGS if shape == "MLA" else [])
    for name in "model", "other":
        for num_tokens in 33, 150:
            assert_handed_off(fleet, plain, story(num_tokens), model=name, cache_salt=salt)
    last = [fleet.workers()[name]["last_pull"] for name in ("decode-1", "decode-2")]
    pairs = [(pull["prefill_worker"], pull["transport"]) for pull in last]
    assert pairs == [("prefill-2", "local"), ("prefill-1", "nixl")]
    assert_answer_depends_on_pulled_tokens(plain, 150, at=40)


def test_sliding_window_with_ngram_speculation_on_decode(start, tmp_path):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    ngram["prompt_lookup_min"] = 1
    workers = {"prefill": ([], []), "decode": ([], ["--speculative-config", json.dumps(ngram)])}
    fleet, plain = start(models.save_random_mistral(tmp_path / "model"), workers)
    # The window is 64 tokens, or two blocks. At 127 it is about to leave a block behind.
    for num_tokens, blocks in (20, 1), (127, 3), (128, 2), (129, 2), (300, 3):
        assert_handed_off(fleet, plain, story(num_tokens), blocks, cache_salt=str(num_tokens))
    # With one token allowed, every draft after the second is right.
    assert_handed_off(fleet, plain, story(200), allowed_token_ids=story(2))
    eventually(lambda: "SpecDecoding metrics" in fleet.processes["decode"].log(), 20)
    assert_answer_depends_on_pulled_tokens(plain, 300, at=260)


@pytest.mark.quick
def test_window_and_full_layers_mixed(start, tmp_path):
    fleet, plain = start(models.save_random_gemma(tmp_path / "model"), meddled=True)
    for fault, reason in ("cut", "pull_failed"), ("damage", "checksum_mismatch"):
        with fleet.counting(**{reason: 1}), fleet.meddler.fault(fault):
            answer = fleet.complete(story(200), cache_salt=fault)
        assert text_of(answer) == text_of(plain.complete(story(200)))
    for num_tokens, blocks in (20, 1 + 1), (127, 4 + 3), (300, 10 + 3):
        assert_handed_off(fleet, plain, story(num_tokens), blocks, cache_salt=str(num_tokens))
    assert_handed_off(fleet, plain, story(400), (13 - 9) + 3, cache_salt="300")
    assert_answer_depends_on_pulled_tokens(plain, 300, at=10)


@pytest.mark.quick
def test_hybrid_mamba(start, tmp_path):
    fleet, plain = start(
        models.save_random_hybrid(tmp_path / "model"), flags=["--no-enable-prefix-caching"]
    )
    for num_tokens in 2, 20, 129, 300, 400:
        assert_handed_off(fleet, plain, story(num_tokens))
    assert_answer_depends_on_pulled_tokens(plain, 300, at=280)


def test_half_precisions_share_a_fleet_and_never_pair_with_each_other(random_llama, tmp_path):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for dtype, name in ("bfloat16", "model"), ("float16", "other"):
            names = [f"{role}-{dtype[0]}" for role in ("prefill", "decode")]
            flags = ["--dtype", dtype]
            for worker in names:
                named = [*flags, "--served-model-name", name, "both"]
                fleet.add_worker(worker, random_llama, vllm_flags=named)
            with contextlib.closing(PlainServer(random_llama, tmp_path, flags)) as plain:
                fleet.wait_for(*names)
                # Rounding depends on the batch. With this cached, the plain server's are the same.
                plain.wait_until_ready().complete(story(129))
                assert_handed_off(fleet, plain, story(129), 4, model=name, also_streamed=False)
        status = run_kvrelay("status", "--port", fleet.port).stdout
    assert "prefill-b cannot pair with decode-f: they differ in identity.dtype," in status


@pytest.mark.quick
def test_adapters_share_no_kv_and_go_to_workers_that_hold_them(start, tmp_path, random_llama):
    paths = [models.save_random_adapter(tmp_path / f"lora{seed}", seed) for seed in range(3)]

    def holding(*indexes):
        named = zip(("a", "b", "c"), indexes, strict=False)
        return ["--lora-modules", *(f"{name}={paths[index]}" for name, index in named)]

    flags = ["--enable-lora", "--dtype", "bfloat16", *holding(0, 1, 2)]
    # Prefill's c has other weights than decode's.
    workers = {"prefill": ([], holding(0, 1, 0)), "decode": ([], [])}
    fleet, plain = start(random_llama, workers, flags)
    texts = set()
    for name in "model", "a", "b":
        plain.complete(story(65), model=name)  # As above.
        texts.add(assert_handed_off(fleet, plain, story(65), 2, model=name))
    with fleet.counting(no_compatible_prefill_worker=1):
        answer = fleet.complete(story(65), model="c", max_tokens=16)
    assert text_of(answer) == text_of(plain.complete(story(65), model="c", max_tokens=16))
    assert len(texts | {text_of(answer)}) == 4


def test_adapter_whose_files_are_replaced_stays_the_one_that_was_loaded(tmp_path, random_llama):
    paths = [models.save_random_adapter(tmp_path / f"lora{seed}", seed) for seed in range(2)]
    # With room for one adapter, vLLM reads each from disk again whenever the other was used.
    flags = ["--enable-lora", "--dtype", "bfloat16", "--lora-modules"]
    flags += [f"{name}={path}" for name, path in zip("ab", paths, strict=True)]
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for role in "prefill", "decode":
            fleet.add_worker(role, random_llama, vllm_flags=flags)
        fleet.wait_for("prefill", "decode")
        with fleet.counting(pulls=3):
            a, b = (text_of(fleet.complete(story(65), model=n, cache_salt="1")) for n in "ab")
            shutil.copytree(paths[1], paths[0], dirs_exist_ok=True)
            assert text_of(fleet.complete(story(65), model="a", cache_salt="2")) == a != b
        cards = fleet.http.get("/v1/models").json()["data"]
    assert [card["root"] for card in cards[1:]] == list(map(str, paths))


def test_data_parallel_engines_are_workers_of_their_own(start, random_llama, salt):
    two_engines = [], ["--data-parallel-size", 2, "--api-server-count", 1]
    fleet, plain = start(random_llama, {"prefill": two_engines, "decode": two_engines})
    eventually(lambda: len(fleet.workers()) == 4)
    for skip in range(4):
        assert_handed_off(fleet, plain, story(70, skip), 3, cache_salt=salt)
    last = [fleet.workers()[name]["last_pull"] for name in ("decode", "decode-dp1")]
    assert {pull["prefill_worker"] for pull in last} == {"prefill", "prefill-dp1"}


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_speculation_whose_drafter_has_kv(start, tmp_path, random_llama, salt, method):
    drafter = models.save_random_eagle(tmp_path / "eagle") if method == "eagle" else random_llama
    draft = {"method": method, "model": str(drafter), "num_speculative_tokens": 3}
    drafting = [], ["--speculative-config", json.dumps(draft)]
    fleet, plain = start(random_llama, {"prefill": drafting, "decode": drafting})
    for num_tokens in 33, 150:
        assert_handed_off(fleet, plain, story(num_tokens), cache_salt=salt)


def test_unequal_block_sizes(start, random_llama, salt):
    """Of 96 and 64, neither divides the other. Blocks are counted in parts of 32."""
    workers = {"prefill": ([], ["--block-size", 96]), "decode": ([], ["--block-size", 64])}
    fleet, plain = start(random_llama, workers)
    for num_tokens, parts in (20, 1), (100, 4), (300, 10 - 2):
        assert_handed_off(fleet, plain, story(num_tokens), parts, cache_salt=salt)


def test_chunked_local_attention(start, tmp_path):
    fleet, plain = start(models.save_random_llama4(tmp_path / "model"))
    # A chunk is 128 tokens. After 128 and 256, decode needs nothing of the chunked layers.
    for skip, num_tokens in enumerate([20, 128, 129, 130, 257, 300]):
        assert_handed_off(fleet, plain, story(num_tokens, skip))
    assert_answer_depends_on_pulled_tokens(plain, 300, at=270)


def test_gemma_3(start, tmp_path):
    fleet, plain = start(models.save_random_gemma(tmp_path / "model", "gemma3_text"))
    for skip, num_tokens in enumerate([20, 127, 300]):
        assert_handed_off(fleet, plain, story(num_tokens, skip))
    assert_answer_depends_on_pulled_tokens(plain, 300, at=270)


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM needs AVX-512 for these")
@pytest.mark.parametrize(
    ("save", "flags"),
    [
        (models.save_random_llama, ["--kv-cache-dtype", "fp8"]),
        (models.save_random_gpt_oss, ["--tool-call-parser", "openai"]),
    ],
    ids=["an 8-bit cache", "gpt-oss"],
)
def test_what_runs_only_in_bfloat16(start, tmp_path, save, flags):
    # In steps of one size, the plain server rounds just as the two workers do.
    steps = ["--dtype", "bfloat16", "--max-num-batched-tokens", 32, "--max-num-seqs", 4]
    fleet, plain = start(save(tmp_path / "model"), flags=[*steps, *flags])
    for skip, num_tokens in enumerate([33, 289]):
        assert_handed_off(fleet, plain, story(num_tokens, skip), also_streamed=False)
