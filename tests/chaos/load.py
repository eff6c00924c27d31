"""Clients that never retry, and compare each answer with a plain server's."""

import contextlib
import json
import random
import threading
from collections import Counter

import httpx

from harness.fleet import BLOCK_SIZE
from harness.models import story
from tests.support.answers import joined

# It is in every chat's prompt and every request's cache salt, and must be in no log.
CANARY = "xylophonist"
_NUM_CLIENTS = 8
# In logprob. bfloat16 keeps a logit of 20 to the nearest 0.125.
_NEAR_TIE = 0.5
_OPTIONS = [
    {},
    {},
    {"stop": ["th"], "min_tokens": 8},
    {"repetition_penalty": 1.2},
    {"frequency_penalty": 0.5},
    {"temperature": 0.8, "seed": 3},
    {"temperature": 0.8, "seed": 4, "n": 2},
]


def make_cases(plain, draw, count):
    cases = []
    for _ in range(count):
        body = {"temperature": 0, "max_tokens": draw.randint(8, 48)} | draw.choice(_OPTIONS)
        body |= {"return_token_ids": True}
        if draw.random() < 0.7:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        # Prompts of whole blocks can fill a pool exactly.
        lengths = [draw.randint(2, 300), draw.randint(2, 300), BLOCK_SIZE * draw.randint(1, 10)]
        prompts = [story(draw.choice(lengths), draw.randrange(50)) for _ in range(2)]
        path, prompt = draw.choice(
            [
                *[("/v1/completions", {"prompt": prompts[0]})] * 3,
                ("/v1/completions", {"prompt": prompts}),
                (
                    "/v1/chat/completions",
                    {"messages": [{"role": "user", "content": f"{CANARY} {prompts[0][:20]}"}]},
                ),
            ]
        )
        cases.append((path, body | prompt, ask(plain.http, path, body | prompt)))
    return cases


class Failed(Exception):
    pass


def ask(http, path, body, leave_early=False):
    """Each choice's text, ending and tokens, the usage, and how many ids the response had."""
    with http.stream("POST", path, json=body) as response:
        if response.status_code != 200:
            raise Failed(response.status_code, response.read())
        if leave_early:
            return next(response.iter_bytes())
        text = response.read().decode()
    if body.get("stream"):
        *events, done = text.removesuffix("\n\n").split("\n\n")
        chunks = [json.loads(event[6:]) for event in events]
        if done != "data: [DONE]" or any("error" in chunk for chunk in chunks):
            raise Failed(text[-500:])
    else:
        chunks = [json.loads(text)]
        for choice in chunks[0]["choices"]:
            choice["delta"] = choice.get("message")
    answer = joined(chunks)
    for chunk in chunks:
        for part in chunk["choices"]:
            choice = answer["choices"][part["index"]]
            choice.setdefault("token_ids", []).extend(part.get("token_ids") or ())
            prompt = part.get("prompt_token_ids") or chunk.get("prompt_token_ids")
            choice["prompt"] = choice.get("prompt") or prompt
    usage = answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]
    return answer["choices"], usage, len({chunk["id"] for chunk in chunks})


def is_explained_by_rounding(plain, body, answer, expected):
    """In half precision, batching tips near ties, and an answer goes its own way from there.

    So a greedy answer is right if the plain server finds each of its tokens nearly the likeliest,
    which wrong KV would not give. Of any other, only the form can be judged.
    """
    (choices, usage, num_ids), (expected_choices, expected_usage, _) = answer, expected
    if (num_ids, usage[0], set(choices)) != (1, expected_usage[0], set(expected_choices)):
        return False
    if any(
        key in body for key in ("seed", "min_tokens", "repetition_penalty", "frequency_penalty")
    ):
        return usage[1] == sum(len(choice["token_ids"]) for choice in choices.values())
    for choice in choices.values():
        tokens = choice["token_ids"]
        scored = plain.complete(choice["prompt"] + tokens, max_tokens=1, prompt_logprobs=1)
        rows = scored["choices"][0]["prompt_logprobs"][-len(tokens) :]
        for token, row in zip(tokens, rows, strict=True):
            if max(e["logprob"] for e in row.values()) - row[str(token)]["logprob"] > _NEAR_TIE:
                return False
    return True


class Load:
    def __init__(self, gateways, cases, seed):
        self.counts, self.problems = Counter(), []
        self._gateways, self._cases, self._seed = gateways, cases, seed
        # As a load balancer would have it.
        self.in_rotation = set(gateways)
        self.leaving = False
        self._may_be_refused, self._lock = False, threading.Lock()

    @contextlib.contextmanager
    def running(self, numbers=range(_NUM_CLIENTS)):
        stop = threading.Event()
        clients = [threading.Thread(target=self._run, args=(n, stop)) for n in numbers]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            stop.set()
            for client in clients:
                client.join()

    @contextlib.contextmanager
    def burst(self, num_clients):
        """More clients. Only while they run is a 429 no failure."""
        self._may_be_refused = True
        with self.running(range(_NUM_CLIENTS, _NUM_CLIENTS + num_clients)):
            yield
        self._may_be_refused = False

    def _run(self, number, stop):
        draw = random.Random(f"{self._seed} {number}")
        while not stop.is_set():
            path, body, expected = draw.choice(self._cases)
            # Mostly cold, so that most of the prompt moves.
            body = body | {"cache_salt": f"{CANARY}{draw.randrange(20)}"}
            leaves = self.leaving and body.get("stream")
            gateway = self._gateways[draw.choice(sorted(self.in_rotation))]
            try:
                answer = ask(gateway.http, path, body, leaves)
                outcome = "cancelled" if leaves else "right" if answer == expected else "wrong"
            except (Failed, httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                outcome, answer = "failed", repr(error)
                if self._may_be_refused and error.args[:1] == (429,):
                    outcome = "refused"
                    stop.wait(0.2)
            with self._lock:
                self.counts[outcome] += 1
            if outcome in ("wrong", "failed"):
                self.problems.append((outcome, body, answer, expected))
