"""Makes the answers to a batch's prompts into the one answer that vLLM would have given."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace

from kvrelay.serving_api.openai_api import DONE
from kvrelay.tasks import Tasks
from kvrelay_worker.attached.bodies import Json, event_json
from kvrelay_worker.attached.vllm_server import Answer

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


class _Merger:
    """Renumbers the prompts' choices and sums their usage, under one response id.

    Each prompt has one choice, since a request for several is never split.
    """

    def __init__(self, response_id: str) -> None:
        self._response_id = response_id
        self._usage_chunks: list[Json] = []

    def whole(self, answers: list[Json]) -> bytes:
        choices = [c for index, answer in enumerate(answers) for c in self._choices(index, answer)]
        return json.dumps(self._summed(answers) | {"choices": choices}).encode()

    def event(self, prompt_index: int, event: bytes) -> bytes:
        """What to send on. Each prompt's usage and end are held back for `end`."""
        chunk = event_json(event)
        if "choices" not in chunk:
            return b"" if event == DONE else event
        if not chunk["choices"]:
            self._usage_chunks.append(chunk)
            return b""
        return _event(
            chunk | {"id": self._response_id, "choices": self._choices(prompt_index, chunk)}
        )

    def end(self) -> bytes:
        return (_event(self._summed(self._usage_chunks)) if self._usage_chunks else b"") + DONE

    def _choices(self, prompt_index: int, answer: Json) -> list[Json]:
        return [choice | {"index": prompt_index} for choice in answer["choices"]]

    def _summed(self, answers: list[Json]) -> Json:
        usage = {name: sum(answer["usage"][name] for answer in answers) for name in _COUNTS}
        return answers[-1] | {"id": self._response_id, "usage": answers[-1]["usage"] | usage}


def merged(answers: list[Answer], response_id: str, stack: AsyncExitStack) -> Answer:
    """One answer for a whole batch, or the first refusal. Closing `stack` stops reading streams."""
    if refusal := next((answer for answer in answers if answer.status != 200), None):
        return refusal
    merger = _Merger(response_id)
    if answers[0].events is None:
        return replace(answers[0], parts=[merger.whole([json.loads(a.parts[0]) for a in answers])])
    readers = Tasks()
    stack.push_async_callback(readers.cancel)
    return replace(answers[0], parts=[], events=_interleaved(answers, merger, readers))


async def _interleaved(
    answers: list[Answer], merger: _Merger, readers: Tasks
) -> AsyncIterator[bytes]:
    # None ends one prompt's stream. While the queue is full, the streams are not read.
    queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(len(answers))

    async def read(index: int, answer: Answer) -> None:
        try:
            async for event in answer.all_parts():
                await queue.put(merger.event(index, event))
        except Exception as error:
            await queue.put(error)
        await queue.put(None)

    for index, answer in enumerate(answers):
        readers.spawn(read(index, answer))
    for _ in answers:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    yield merger.end()


def _event(chunk: Json) -> bytes:
    return b"data: %s\n\n" % json.dumps(chunk).encode()
