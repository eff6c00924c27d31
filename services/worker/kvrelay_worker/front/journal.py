"""What a stream's client has been sent, so that another worker can go on from there. No I/O.

That worker plays the same steps to vLLM's OpenAI layer, which so makes the same events and ends up
with the same parsers' state and usage. The events that the client has are then dropped.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from kvrelay.routes import DONE
from kvrelay.v1 import journal_pb2 as pb

_HEAD = re.compile(rb'data: \{"id":"(?:[^"\\]|\\.)*+",(?:"object":"[^"]*",)?"created":\d+')
_CHOICE = re.compile(rb'"choices":\[(?:\{"index":(\d+)|\])')


class Diverged(Exception):
    """This worker's answer is not the one that the client has the start of."""


@dataclass(frozen=True)
class Past:
    """What earlier workers made of one prompt."""

    prompt: pb.JournalPrompt
    steps: list[pb.JournalStep]


class Journal:
    def __init__(self, earlier: bytes = b"") -> None:
        past = pb.Journal.FromString(earlier)
        steps = defaultdict(list)
        for step in past.steps:
            steps[step.prompt].append(step)
        self._pasts = {p.index: Past(p, steps[p.index]) for p in past.prompts}
        self._head = past.head
        self._to_drop = Counter(past.sent)
        self._is_resumed = bool(earlier)
        self._num_prompts = 0
        self._failed = False
        # Goes out with the next event.
        self.notes = pb.Journal()

    def next_prompt(self) -> tuple[int, Past | None]:
        """Called for each of the request's prompts in turn, if its steps are to be noted."""
        self._num_prompts += 1
        return self._num_prompts - 1, self._pasts.get(self._num_prompts - 1)

    def pass_event(self, event: bytes) -> tuple[bytes, bytes]:
        """What to send of an event, and the journal's part that goes with it. Raises Diverged."""
        if event.startswith(b":") or not event:
            return event, b""
        if event == DONE or event.startswith(b'data: {"error"'):
            self._failed |= event != DONE
            if self._to_drop.total() and not self._failed:
                raise Diverged("it has fewer events")
            return event, b""
        head = _HEAD.match(event)
        choice = head and _CHOICE.search(event, head.end())
        is_one_event = event.find(b"\n\n") == len(event) - 2
        if not (head and choice and is_one_event and self._num_prompts):
            if self._is_resumed:
                raise Diverged("its events are of another kind")
            return event, b""
        key = int(choice[1]) + 1 if choice[1] else 0
        if self._to_drop[key]:
            self._to_drop[key] -= 1
            return b"", b""
        notes, self.notes = self.notes, pb.Journal()
        notes.sent.append(key)
        if not self._head:
            self._head = notes.head = head[0]
        if self._is_resumed:
            event = self._head + event[head.end() :]
        return event, notes.SerializeToString()
