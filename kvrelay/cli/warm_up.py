"""Has a new fleet's workers time some steps, so that `kvrelay balance --trace` can model them."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kvrelay.cli.web import GatewayClient
from kvrelay.errors import SetupError
from kvrelay.fleet.role_change import Listed
from kvrelay.replay.trace import Arrival
from kvrelay.serving_api.openai_api import COMPLETIONS

_ENOUGH_STEPS = 100
_MAX_PROMPT_TOKENS = 4096
_LONG_QUANTILES = 0.95, 0.25, 0.5, 0.75, 0.95, 0.5
# These run together, and end one after another, so that steps have many sizes of batch.
_SHORT_PROMPTS = 12
_MOST_ANSWER_TOKENS = 112
_TIMEOUT_S = 600
# For the next heartbeats to bring what was learned.
_REPORT_S = 1.5


def needs_warm_up(workers: Sequence[Listed], arrivals: Sequence[Arrival]) -> bool:
    """Whether the workers have done less than `warm_up` would have them do."""
    decode_steps = sum(w["work"]["steps"] for w in workers if w["role"] == "decode")
    num_tokens = sum(w["work"]["tokens"] for w in workers)
    return bool(decode_steps < _ENOUGH_STEPS or num_tokens < sum(_lengths(workers, arrivals)))


def warm_up(gateway: GatewayClient, workers: Sequence[Listed], arrivals: Sequence[Arrival]) -> None:
    """Sends a few prompts of the trace's lengths, and then a batch. Raises SetupError."""
    room = min(worker["max_model_len"] for worker in workers)

    def ask(prompt_tokens: int, answer_tokens: int) -> None:
        body = {
            "model": workers[0]["models"][0],
            "prompt": random.choices(range(100, 250), k=prompt_tokens),
            "max_tokens": min(answer_tokens, room - prompt_tokens),
            "ignore_eos": True,
        }
        status, reply = gateway.call(COMPLETIONS, body, timeout_s=_TIMEOUT_S)
        if status != 200:
            raise SetupError(f"a request to time the workers got status {status}: {reply}")

    for num_tokens in _lengths(workers, arrivals):
        ask(num_tokens, 8)
    answers = [_MOST_ANSWER_TOKENS * (n + 1) // _SHORT_PROMPTS for n in range(_SHORT_PROMPTS)]
    with ThreadPoolExecutor(_SHORT_PROMPTS) as pool:
        list(pool.map(ask, [min(64, room // 2)] * _SHORT_PROMPTS, answers))
    time.sleep(_REPORT_S)


def _lengths(workers: Sequence[Listed], arrivals: Sequence[Arrival]) -> list[int]:
    lengths = sorted(arrival.prompt_tokens for arrival in arrivals)
    limit = min(_MAX_PROMPT_TOKENS, *(worker["max_model_len"] - 1 for worker in workers))
    return [min(limit, max(2, lengths[int(q * len(lengths))])) for q in _LONG_QUANTILES]
