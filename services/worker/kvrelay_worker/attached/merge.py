"""Makes the answers to a batch's prompts into the one answer that vLLM would have given. Pure."""

import json

from kvrelay.openai_api import DONE
from kvrelay_worker.attached.bodies import Json

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


def event_json(event: bytes) -> Json:
    """Empty for a comment or the end."""
    fields: Json = json.loads(event[5:]) if event.startswith(b"data: {") else {}
    return fields


class Merger:
    """Each prompt has one choice, since a request for several is never split."""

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


def _event(chunk: Json) -> bytes:
    return b"data: %s\n\n" % json.dumps(chunk).encode()
