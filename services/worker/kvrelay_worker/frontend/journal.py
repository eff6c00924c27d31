"""What a stream's client has been sent, so that another worker can go on from there. No I/O.

That worker plays the same tokens to vLLM's OpenAI layer. The layer then makes the same events, and
its parsers and usage end up in the same state. Events that the client already has are dropped.
"""

import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import msgspec

from kvrelay.openai_api import DONE
from kvrelay.v1 import journal_pb2 as pb

_DATA = b"data: "
_ID = re.compile(rb'("(?:id|item_id|call_id|created_at)":)("(?:[^"\\]|\\.)*+"|[\d.]+)')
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


@dataclass(frozen=True)
class Past:
    """What the journal holds on one prompt, from the workers that had the stream before."""

    prompt: pb.JournalPrompt
    steps: list[pb.JournalStep]


class Journal:
    def __init__(self, earlier: bytes = b"", sees_tokens: bool = False) -> None:
        """`sees_tokens` is false on an attached worker, which cannot go on with a stream."""
        self._sees_tokens = sees_tokens
        past = pb.Journal.FromString(earlier)
        steps = defaultdict(list)
        for step in past.steps:
            steps[step.prompt].append(step)
        self._pasts = {p.index: Past(p, steps[p.index]) for p in past.prompts}
        self._head = past.head
        self._earlier_ids = deque(past.ids)
        self._ids: dict[bytes, bytes] = {}
        self._to_drop = Counter(past.sent)
        self._is_resumed = bool(earlier)
        self._num_prompts = 0
        # The HTTP status of the error event that the stream has had. 0: it has had none.
        self.error_status = 0
        # What has been noted since the last event. It goes out with the next one.
        self.notes = pb.Journal()

    def first_id(self) -> str:
        """Of a stream of named events that has moved here: the id that its first event had."""
        return msgspec.json.decode(self._earlier_ids[0], type=str) if self._earlier_ids else ""

    def next_prompt(self) -> tuple[int, Past | None]:
        """Call it for each streamed prompt in turn. Returns its index, and any past."""
        self._num_prompts += 1
        return self._num_prompts - 1, self._pasts.get(self._num_prompts - 1)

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
            key = chunk.choices[0].index + 1 if chunk.choices else 0
            return self._pass(self._with_first_head(event, chunk), key)
        # These begin before their prompt reaches the engine.
        if is_whole and self._sees_tokens and event.startswith(_NAMED):
            return self._pass(_ID.sub(self._first_id, event), 0)
        if self._is_resumed:
            raise Diverged("its events are of another kind")
        return event, b""

    def _with_first_head(self, event: bytes, chunk: _Chunk) -> bytes:
        """A client must see one id and one time of creation, those of the stream's first worker."""
        if not self._head:
            head = {
                name: getattr(chunk, name) for name in ("id", "object", "created", "request_id")
            }
            fields = {name: value for name, value in head.items() if value is not None}
            self._head = self.notes.head = _DATA + msgspec.json.encode(fields)[:-1]
        if not self._is_resumed:
            return event
        first = _read_fields(self._head.removeprefix(_DATA) + b"}")
        return b"%s%s\n\n" % (_DATA, msgspec.json.encode(_read_fields(event[len(_DATA) :]) | first))

    def _pass(self, event: bytes, key: int) -> tuple[bytes, bytes]:
        if self._to_drop[key]:
            self._to_drop[key] -= 1
            return b"", b""
        notes, self.notes = self.notes, pb.Journal()
        notes.sent.append(key)
        return event, notes.SerializeToString()

    def _first_id(self, match: re.Match[bytes]) -> bytes:
        """Ids are random, and come in the same order on every worker."""
        if match[2] not in self._ids:
            if not self._earlier_ids:
                self.notes.ids.append(match[2])
            self._ids[match[2]] = self._earlier_ids.popleft() if self._earlier_ids else match[2]
        return match[1] + self._ids[match[2]]


def _chunk_of(event: bytes) -> _Chunk:
    """Empty for an event of another kind."""
    try:
        return _read_chunk(event.removeprefix(_DATA))
    except ValueError:
        return _Chunk()
