"""The decision to prefill locally, and the guess at the prefix cache that it rests on."""

import pytest

from kvrelay.fleet.prefix_memory import PrefixMemory
from kvrelay.fleet.reasons import LocalPrefill
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.local_prefill import PromptFacts, local_reason


@pytest.mark.parametrize(
    ("facts", "min_remote_tokens", "reason"),
    [
        (PromptFacts(1), 0, LocalPrefill.SHORT_PROMPT),
        (PromptFacts(2), 0, None),
        (PromptFacts(20, cached_tokens=16), 0, None),
        (PromptFacts(7), 8, LocalPrefill.SHORT_PROMPT),
        (PromptFacts(8), 8, None),
        (PromptFacts(27, cached_tokens=20), 8, LocalPrefill.CACHED_PROMPT),
        (PromptFacts(28, cached_tokens=20), 8, None),
        (PromptFacts(99, has_media=True), 0, LocalPrefill.MEDIA),
        (PromptFacts(0, has_embeds=True), 8, LocalPrefill.PROMPT_EMBEDS),
    ],
)
def test_prompt_is_handed_off_when_enough_is_missing(facts, min_remote_tokens, reason):
    assert local_reason(facts, min_remote_tokens) == reason


def hashes(num_tokens, first=0, salt=""):
    return CacheGuess(4, 0).hashes((first, *range(1, num_tokens)), salt)


def test_memory_knows_whole_chunks_of_the_same_prefix_and_namespace():
    memory = PrefixMemory()
    memory.remember(hashes(12), 100)
    assert [memory.num_known(hashes(n)) for n in (3, 4, 11, 12, 40)] == [0, 1, 2, 3, 3]
    assert memory.num_known(hashes(12, first=99)) == memory.num_known(hashes(12, salt="x")) == 0


def test_full_memory_forgets_the_oldest_prompts_tail_first():
    memory = PrefixMemory()
    memory.remember(hashes(12), 4)
    memory.remember(hashes(8, salt="newer"), 4)
    assert (memory.num_known(hashes(12)), memory.num_known(hashes(8, salt="newer"))) == (2, 2)
