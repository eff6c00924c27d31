"""Clients that never retry, and compare each answer with a plain server's."""

import contextlib
import json
import random
import threading
from collections import Counter

import httpx

from tests.support.answers import joined
from tests.support.models import story

# It is in every chat's prompt and every request's cache salt, and must be in no log.
CANARY = "xylophonist"
_NUM_CLIENTS = 8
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
        if draw.random() < 0.7:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        prompts = [story(draw.randint(2, 300), draw.randrange(50)) for _ in range(2)]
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
    """Each choice's text and ending, and the usage."""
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
    usage = answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]
    return answer["choices"], usage, len({chunk["id"] for chunk in chunks})


class Load:
    def __init__(self, gateways, cases, seed):
        self.counts, self.problems = Counter(), []
        self._gateways, self._cases, self._seed = gateways, cases, seed
        # As a load balancer would have it.
        self.in_rotation = set(gateways)
        self.leaving = False
        self._stop, self._lock = threading.Event(), threading.Lock()

    @contextlib.contextmanager
    def running(self):
        clients = [threading.Thread(target=self._run, args=(n,)) for n in range(_NUM_CLIENTS)]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            self._stop.set()
            for client in clients:
                client.join()

    def _run(self, number):
        draw = random.Random(f"{self._seed} {number}")
        while not self._stop.is_set():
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
            with self._lock:
                self.counts[outcome] += 1
            if outcome in ("wrong", "failed"):
                self.problems.append((outcome, body, answer, expected))
