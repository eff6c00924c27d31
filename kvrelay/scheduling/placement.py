"""Where a prompt is best computed, and when its first token should be sent."""

from kvrelay.scheduling.goals import Goals

# Tokens that are computed again also hold up every prompt that comes later, so they count this
# many times as much as those that are queued already.
_OWN_TOKENS_WEIGHT = 4
# Up to this share of its first-token goal, a prefill worker's queue is no reason to pass it over.
_SHORT_QUEUE_GOALS = 0.25
# The same, until the worker knows its speed.
_SHORT_QUEUE_TOKENS = 2048
# A decode worker may have this much more load than the least loaded at no cost.
_FREE_IMBALANCE = 1.25
# Equal workers' models differ this much by chance.
_SAME_SPEED = 0.6
# After a handoff, the second token needs the step in which the pull ends, and then its own.
_STEPS_TO_SECOND_TOKEN = 2
# On a busy engine, a pull also waits for the step that is running, and for one to start it.
STEPS_BEFORE_PULL = 2
# A held token is sent this early in its goal, to reach its client in time.
_HOLD_GOAL_SHARE = 0.95
# However slow a handoff is, its prefill keeps half of the first-token goal.
_MAX_LEAD_GOALS = 0.5
# Fewer tokens than this add less than one step to a stream's gap, even on a CPU.
_FEW_TOKENS = 32


def min_remote_tokens(given: int | None, quick_prompt_tokens: int) -> int:
    """The fewest uncached tokens that are handed off. Unless given, those that are worth it."""
    return max(_FEW_TOKENS, quick_prompt_tokens) if given is None else given


def cost_tokens(queued_tokens: float, uncached_tokens: float) -> float:
    """What it costs to compute a prompt on a worker. Divided by its pace, the least wins."""
    return queued_tokens + _OWN_TOKENS_WEIGHT * uncached_tokens


def rate_among_peers(tokens_per_s: float, num_requests: int, best_tokens_per_s: float) -> float:
    """The pace by which workers of one role are ranked. Both rates are for an engine alone.

    The pace beside streams changes too fast to say when a long queue will end. An idle worker
    counts as fast as any, or one that once was slow would never learn better.
    """
    is_slower = num_requests and 0 < tokens_per_s < _SAME_SPEED * best_tokens_per_s
    return tokens_per_s if is_slower else best_tokens_per_s or 1


def useful_cached_tokens(
    cached_tokens: int, prompt_tokens: int, num_requests: int, fewest_requests: int
) -> float:
    """A busy decode worker's cache counts less, or it would draw every prompt that starts alike.

    Four extra requests outweigh a full cache hit.
    """
    num_extra = max(0, num_requests - _FREE_IMBALANCE * fewest_requests)
    return max(0, cached_tokens - num_extra * prompt_tokens / _OWN_TOKENS_WEIGHT)


def is_queue_short(queued_tokens: float, tokens_per_s: float, ttft_goal_s: float) -> bool:
    """Whether a prefill worker gets a prompt, however soon a decode worker could compute it."""
    return queued_tokens <= (_SHORT_QUEUE_GOALS * ttft_goal_s * tokens_per_s or _SHORT_QUEUE_TOKENS)


def is_sooner_in_place(
    decode_cost: float, decode_rate: float, prefill_cost: float, prefill_rate: float
) -> bool:
    """For a prefill queue that is not short. If either rate is unknown, they count as equal."""
    speed_ratio = decode_rate / prefill_rate if decode_rate and prefill_rate else 1
    return decode_cost < prefill_cost * speed_ratio


def second_token_s(pull_s: float, step_s: float, is_busy: bool) -> float:
    """How long after its prefill a prompt that is handed off gets its second token."""
    return pull_s + (_STEPS_TO_SECOND_TOKEN + is_busy * STEPS_BEFORE_PULL) * step_s


def prefill_lead_s(second_token_s: float, goals: Goals) -> float:
    """How long before its deadline a prefill must end, if its token will be held for the next."""
    if second_token_s <= goals.itl_s:
        return 0
    lead_s = second_token_s - goals.itl_s + (1 - _HOLD_GOAL_SHARE) * goals.ttft_s
    return min(lead_s, _MAX_LEAD_GOALS * goals.ttft_s)


def first_token_hold_s(age_s: float, second_token_s: float, goals: Goals) -> float:
    """How long the first token may wait for the second, if their gap would be too long."""
    if second_token_s <= goals.itl_s:
        return 0
    if age_s > goals.ttft_s:  # It is late already, so only its gaps can still be good.
        return goals.ttft_s
    return max(0, _HOLD_GOAL_SHARE * goals.ttft_s - age_s)
