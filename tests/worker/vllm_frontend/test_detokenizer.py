"""The text after a prompt's tail, against what vLLM's detokenizer makes after the whole prompt."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from kvrelay_worker.vllm_frontend.detokenizer import new_detokenizer

PIECES = (
    "a word",
    " ",
    "\n",
    "漢字" * 5,
    "🙂",
    "é",
    "</s>",
    "</s>" * 20,
    " " * 20,
    "plain text " * 3,
)


def byte_level():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(["a word"], 260, special_tokens=["</s>"], show_progress=False)
    return Tokenizer.from_str(trained.to_str())


def byte_fallback():
    """Like Llama 2's, which strips a first space, and spoils a whole run of bytes if it is cut."""
    tokens = [*"▁abcdefghijklmnopqrstuvwxyz", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def texts_of(detokenizer, token_ids):
    texts = []
    for token_id in token_ids:
        detokenizer.update([token_id], False)
        texts.append(detokenizer.get_next_output_text(False, True))
    return texts


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_each_tokens_text_is_as_after_the_whole_prompt(make, skips):
    tokenizer, draw = PreTrainedTokenizerFast(tokenizer_object=make()), random.Random(0)
    params = SamplingParams(skip_special_tokens=skips)
    token_ids = tokenizer.encode("".join(draw.choices(PIECES, k=80)))
    for cut in range(1, len(token_ids)):
        prompt, answer = token_ids[:cut], token_ids[cut : cut + 8]
        request = SimpleNamespace(request_id="", sampling_params=params, prompt_token_ids=prompt)
        theirs = IncrementalDetokenizer.from_new_request(tokenizer, request)
        ours = new_detokenizer(tokenizer, {"prompt_token_ids": prompt}, params)
        assert texts_of(ours, answer) == texts_of(theirs, answer), cut
