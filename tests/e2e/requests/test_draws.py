"""Random draws, on a model to which every token is as likely as any other."""

import contextlib
import shutil

import pytest
from safetensors.torch import load_file, save_file

from harness.fleet import Fleet
from harness.models import story

RANDOM = {"stream": True, "temperature": 1.0, "ignore_eos": True, "return_token_ids": True}
ALWAYS = {"x-kvrelay-handoff": "always"}


@pytest.fixture(scope="module")
def flat(tmp_path_factory, random_llama):
    folder = tmp_path_factory.mktemp("flat")
    model = shutil.copytree(random_llama, folder / "model")
    weights = load_file(model / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["lm_head.weight"] * 0}, model / "model.safetensors"
    )
    with contextlib.closing(Fleet(folder)) as fleet:
        # As `kvrelay up` would, give both the same flags.
        flags = ["--seed", 5, "--max-num-batched-tokens", 64, "--max-num-seqs", 8]
        fleet.add_worker("prefill", model, vllm_flags=flags)
        fleet.add_worker("decode", model, ["--min-remote-tokens", 1000], flags)
        fleet.wait_for("prefill", "decode")
        yield fleet


def token_ids(chunks):
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def test_prefill_and_decode_do_not_repeat_each_others_draws(flat, salt):
    options = RANDOM | {"max_tokens": 2, "cache_salt": salt, "extra_headers": ALWAYS}
    with flat.counting(pulls=20):
        pairs = [token_ids(flat.complete(story(8, skip), **options)) for skip in range(20)]
    assert sum(first == second for first, second in pairs) <= 2


def test_unseeded_stream_with_a_penalty_is_prefilled_in_chunks(flat, salt):
    with flat.counting(short_prompt=1):
        chunks = flat.complete(story(300), frequency_penalty=0.5, cache_salt=salt, **RANDOM)
    assert len(token_ids(chunks)) == 8


def test_seed_gives_the_same_draws_whether_its_prompt_is_prefilled_in_chunks_or_not(flat, salt):
    with flat.counting(short_prompt=2):
        whole, chunked = (
            token_ids(flat.complete(story(length), seed=3, cache_salt=salt, **RANDOM))
            for length in (8, 300)
        )
    assert whole == chunked
    assert len(set(whole)) > 4
