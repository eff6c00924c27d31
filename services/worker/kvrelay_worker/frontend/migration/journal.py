"""What a stream's client has been sent, so that another worker can go on from there. No I/O.

That worker plays the same tokens to vLLM's OpenAI layer. The layer then makes the same events, and
its parsers and usage end up in the same state. Events that the client already has are dropped.
"""

import re
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec

from kvrelay.serving_api.openai_api import DONE
from kvrelay.v1 import journal_pb2 as pb
from kvrelay.v1.fleet_pb2 import Handoff

_DATA = b"data: "
_ID = re.compile(rb'("(?:id|item_id|call_id|created_at)":)("(?:[^"\\]|\\.)*+"|[\d.]+)')
# How the named events of the Responses and Messages APIs begin.
_NAMED = (b"event: response.", b"event: message_", b"event: content_block_")


class _Choice(msgspec.Struct):
    index: int


class _Error(msgspec.Struct):
    code: int | str | None = None


class _Chunk(msgspec.Struct):
    """The fields of a completion's or a chat's event that the journal needs."""

    id: str | None = None
    object: str | None = None
    created: int | None = None
    request_id: str | None = None
    choices: list[_Choice] | None = None
    error: _Error | str | None = None


_read_chunk = msgspec.json.Decoder(_Chunk).decode
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Diverged(Exception):
    """This worker's answer is not the one that the client has the start of."""


@dataclass
class Past:
    """What the journal holds on one prompt, from the workers that had the stream before."""

    prompt: pb.JournalPrompt
    steps: list[pb.JournalStep] = field(default_factory=list)
    # Set if the latest of them pinned the KV as it gave the request up.
    handoff: Handoff | None = None


class Journal:
    """One request's journal: what earlier workers sent its client, and what this one adds."""

    def __init__(self, earlier: bytes = b"", sees_tokens: bool = False) -> None:
        """`sees_tokens` is false on an attached worker, which cannot go on with a stream."""
        self._sees_tokens = sees_tokens
        # By the prompt's index.
        self.pasts: dict[int, Past] = {}
        self._head = b""
        self._earlier_ids: deque[bytes] = deque()
        self._ids: dict[bytes, bytes] = {}
        # By `_key`, how many of the coming events the client has already.
        self._to_drop: Counter[int] = Counter()
        self._is_resumed = False
        self._num_prompts = 0
        # The HTTP status of the error event that the stream has had. 0: it has had none.
        self.error_status = 0
        # What has been noted since the last event. It goes out with the next one.
        self.notes = pb.Journal()
        self.extend(earlier)

    def extend(self, earlier: bytes) -> None:
        """Takes the next part of what other workers have noted."""
        if not earlier:
            return
        past = pb.Journal.FromString(earlier)
        self._is_resumed = True
        for prompt in past.prompts:
            self.pasts.setdefault(prompt.index, Past(prompt))
        for step in past.steps:
            if step.prompt in self.pasts:
                self.pasts[step.prompt].steps.append(step)
        for index in self.pasts.keys() & past.handoffs.keys():
            self.pasts[index].handoff = past.handoffs[index]
        self._head = past.head or self._head
        self._earlier_ids += past.ids
        self._to_drop.update(past.sent)

    def take_notes(self) -> bytes:
        """Serializes what this worker has noted since the last call, for the gateway to keep."""
        notes = self.notes
        self.notes = pb.Journal()
        return notes.SerializeToString()

    def first_id(self) -> str:
        """The id in the first event of a Responses or Messages stream that moved here, or empty."""
        return msgspec.json.decode(self._earlier_ids[0], type=str) if self._earlier_ids else ""

    def next_prompt(self) -> int:
        """Registers the next prompt whose tokens are to be noted, and returns its index."""
        self._num_prompts += 1
        return self._num_prompts - 1

    def is_sent(self, event: bytes) -> bool:
        """Whether `pass_event` would drop the event, as one that the client has."""
        if event.startswith(_NAMED):
            return self._to_drop[0] > 0
        choices = _chunk_of(event).choices
        return choices is not None and self._to_drop[_key(choices)] > 0

    def pass_event(self, event: bytes) -> tuple[bytes, bytes]:
        """What to send of an event, and the journal's part that goes with it. Raises Diverged."""
        if event.startswith(b":") or not event:
            return event, b""
        is_whole = event.find(b"\n\n") == len(event) - 2
        chunk = _chunk_of(event) if is_whole else _Chunk()
        if chunk.error or event.startswith(b"event: error"):
            code = getattr(chunk.error, "code", None)
            self.error_status = code if isinstance(code, int) and 400 <= code < 600 else 500
            return event, b""
        if event == DONE:
            if self._to_drop.total() and not self.error_status:
                raise Diverged("it has fewer events")
            return event, b""
        if chunk.choices is not None and self._num_prompts:
            return self._pass(self._with_first_head(event, chunk), _key(chunk.choices))
        # Named events begin before their prompt reaches the engine, so `_num_prompts` may be 0.
        if is_whole and self._sees_tokens and event.startswith(_NAMED):
            return self._pass(_ID.sub(self._first_id, event), 0)
        if self._is_resumed:
            raise Diverged("its events are of another kind")
        return event, b""

    def _with_first_head(self, event: bytes, chunk: _Chunk) -> bytes:
        """Gives an event the id and creation time that the stream had on its first worker."""
        if not self._head:
            head = {
                name: getattr(chunk, name) for name in ("id", "object", "created", "request_id")
            }
            fields = {name: value for name, value in head.items() if value is not None}
            self._head = _DATA + msgspec.json.encode(fields)[:-1]
            self.notes.head = self._head
        if not self._is_resumed:
            return event
        first = _read_fields(self._head.removeprefix(_DATA) + b"}")
        return b"%s%s\n\n" % (_DATA, msgspec.json.encode(_read_fields(event[len(_DATA) :]) | first))

    def _pass(self, event: bytes, key: int) -> tuple[bytes, bytes]:
        """Drops an event that the client has. Any other is noted, and returned with the notes."""
        if self._to_drop[key]:
            self._to_drop[key] -= 1
            return b"", b""
        self.notes.sent.append(key)
        return event, self.take_notes()

    def _first_id(self, match: re.Match[bytes]) -> bytes:
        """Replaces a random id with the first worker's. Every worker makes ids in one order."""
        if match[2] not in self._ids:
            if not self._earlier_ids:
                self.notes.ids.append(match[2])
            self._ids[match[2]] = self._earlier_ids.popleft() if self._earlier_ids else match[2]
        return match[1] + self._ids[match[2]]


def _key(choices: list[_Choice]) -> int:
    """What an event is counted under: its choice's index plus 1, or 0 if it has no choice."""
    return choices[0].index + 1 if choices else 0


def _chunk_of(event: bytes) -> _Chunk:
    """Parses a completion's or a chat's event. Empty for an event of another kind."""
    try:
        return _read_chunk(event.removeprefix(_DATA))
    except ValueError:
        return _Chunk()
