"""One choice of a stream whose tokens come from more than one engine. No I/O."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kvrelay.v1.journal_pb2 import Journal, JournalStep
from kvrelay_worker.frontend.migration.journal import Diverged


class Detokenizer(Protocol):
    """vLLM's IncrementalDetokenizer, which also finds stop strings."""

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None: ...

    def get_next_output_text(self, finished: bool, delta: bool) -> str: ...


@dataclass(frozen=True)
class Ending:
    """Why a choice ended, in vLLM's terms."""

    finish_reason: str
    stop_reason: int | str | None = None


@dataclass(frozen=True)
class Step:
    """What one of vLLM's outputs adds to a choice."""

    token_ids: list[int]
    logprobs: list[Any]
    text: str
    ending: Ending | None
    # False if the journal has it already.
    is_new: bool


class Choice:
    """Cuts tokens into the steps that the journal lists, and after those into new steps.

    The text is made here, from all the tokens, and the engine's is not used. So a character or a
    stop string that is split between two engines comes out as it would have from one.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self.finished = False
        self._past: deque[JournalStep] = deque()
        self._detokenizer = detokenizer
        self._token_ids: deque[int] = deque()
        self._logprobs: deque[Any] = deque()
        self._ending: Ending | None = None

    def expect(self, past: Iterable[JournalStep]) -> None:
        """Adds steps from the journal, which the next tokens must reproduce."""
        self._past += past

    def add_journaled_tokens(self) -> list[int]:
        """Adds the journal's tokens and returns them, so that no engine samples them again."""
        token_ids = [token_id for step in self._past for token_id in step.token_ids]
        if self._past:
            self.add(token_ids, (), _ending_of(self._past[-1]))
        return token_ids

    def add(self, token_ids: Sequence[int], logprobs: Iterable[Any], ending: Ending | None) -> None:
        """Adds an engine's next tokens, which `steps` then gives out."""
        self._token_ids += token_ids
        self._logprobs += logprobs
        self._ending = ending

    def steps(self) -> Iterator[Step]:
        """The steps that the tokens added so far complete. Raises Diverged."""
        while self._past and (self._ending or len(self._token_ids) >= len(self._past[0].token_ids)):
            sent = self._past.popleft()
            step = self._take(min(len(sent.token_ids), len(self._token_ids)), is_new=False)
            if step.token_ids != sent.token_ids or step.ending != _ending_of(sent):
                raise Diverged("it drew other tokens")
            yield step
        if not (self._past or self.finished) and (self._token_ids or self._ending):
            yield self._take(len(self._token_ids), is_new=True)

    def _take(self, count: int, is_new: bool) -> Step:
        """Detokenizes the next `count` tokens into a step. A new step ends at a stop string."""
        token_ids: list[int] = []
        stop = None
        while len(token_ids) < count and not (stop and is_new):
            token_ids.append(self._token_ids.popleft())
            is_stop_token = not self._token_ids and _ends_on_a_token(self._ending)
            stop = stop or self._detokenizer.update(token_ids[-1:], is_stop_token)
        ending = None if self._token_ids else self._ending
        if stop:
            ending = Ending("stop", stop)
        self.finished = ending is not None
        logprobs = [self._logprobs.popleft() for _ in token_ids if self._logprobs]
        text = self._detokenizer.get_next_output_text(self.finished, True)
        return Step(token_ids, logprobs, text, ending, is_new)


def _ends_on_a_token(ending: Ending | None) -> bool:
    return bool(
        ending and ending.finish_reason == "stop" and not isinstance(ending.stop_reason, str)
    )


def _ending_of(step: JournalStep) -> Ending | None:
    if not step.finish_reason:
        return None
    field = step.WhichOneof("stop")
    return Ending(step.finish_reason, getattr(step, field) if field else None)


def note_step(
    notes: Journal, prompt: int, choice: int, token_ids: Iterable[int], ending: Ending | None
) -> None:
    """Adds to a journal the tokens that one output adds to a choice."""
    step = notes.steps.add(prompt=prompt, choice=choice, token_ids=token_ids)
    if ending:
        step.finish_reason = ending.finish_reason
        if isinstance(ending.stop_reason, str):
            step.stop_text = ending.stop_reason
        elif ending.stop_reason is not None:
            step.stop_token_id = ending.stop_reason
