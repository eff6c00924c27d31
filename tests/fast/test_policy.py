import pytest

from kvrelay.reasons import LocalPrefill
from kvrelay_worker.local_prefill import PrefixGuess, Prompt, local_reason


def prompt(num_tokens, **fields):
    return Prompt(list(range(num_tokens)), **fields)


@pytest.mark.parametrize(
    ("asked", "min_remote_tokens", "reason"),
    [
        (prompt(1), 0, LocalPrefill.SHORT_PROMPT),
        (prompt(2), 0, None),
        (prompt(20), 0, None),
        (prompt(7, cache_salt="cold"), 8, LocalPrefill.SHORT_PROMPT),
        (prompt(8, cache_salt="cold"), 8, None),
        (prompt(27), 8, LocalPrefill.CACHED_PROMPT),
        (prompt(28), 8, None),
        (prompt(99, must_prefill_locally=LocalPrefill.MEDIA), 0, LocalPrefill.MEDIA),
    ],
)
def test_prompt_is_handed_off_when_enough_of_it_is_missing(asked, min_remote_tokens, reason):
    guess = PrefixGuess(block_size=4, capacity_blocks=100)
    guess.remember(prompt(20))
    assert local_reason(asked, guess, min_remote_tokens) == reason


def test_guess_needs_the_whole_prefix_and_leaves_the_last_token_to_compute():
    guess = PrefixGuess(block_size=4, capacity_blocks=100)
    guess.remember(prompt(12))
    assert [guess.cached_tokens(prompt(n)) for n in (4, 5, 12, 13, 40)] == [0, 4, 8, 12, 12]
    assert guess.cached_tokens(Prompt([99, *range(1, 13)])) == 0


def test_full_guess_forgets_the_oldest_prompts_tail_first():
    guess = PrefixGuess(block_size=4, capacity_blocks=4)
    guess.remember(prompt(12))
    guess.remember(prompt(8, cache_salt="newer"))
    assert guess.cached_tokens(prompt(13)) == 8
    assert guess.cached_tokens(prompt(9, cache_salt="newer")) == 8
