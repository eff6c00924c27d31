"""Joins the tokens that several engines sampled for one prompt into one stream of vLLM's outputs.

A stream's first tokens may come from a prefill worker, or from a decode worker that was lost. If
the sampling parameters allow it, this engine *continues*: it gets those tokens as a part of its
prompt. If not, it *replays*: it is made to generate them again, by the connector's `replay.py`.
Every token is noted in the journal, for the worker after this one.
"""

import copy
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from vllm.engine.protocol import EngineClient
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from kvrelay.reasons import Migration
from kvrelay.v1.journal_pb2 import JournalStep
from kvrelay_worker.frontend.choice import Choice, Ending, journal_step
from kvrelay_worker.frontend.journal import Diverged, Journal
from kvrelay_worker.vllm_sampling import can_continue
from kvrelay_worker.vllm_versions import new_detokenizer


class TokenStream:
    """An unstreamed prompt has one too, which only passes the engine's output on."""

    def __init__(
        self, engine: EngineClient, journal: Journal, prompt: Any, params: SamplingParams
    ) -> None:
        is_streamed = params.output_kind is RequestOutputKind.DELTA
        self._engine = engine
        self._journal = journal if is_streamed else Journal()
        self._index, self._past = self._journal.next_prompt()
        self._prompt, self._params = prompt, params
        self.can_continue = (
            is_streamed and prompt["type"] == "token" and can_continue(engine.vllm_config, params)
        )
        how = Migration.CONTINUED if self.can_continue else Migration.REPLAYED
        self.migration = how if self._past else None
        self.num_past_tokens = sum(len(s.token_ids) for s in self._past.steps) if self._past else 0
        # The journal's note on the prompt, from its first output on.
        self._note = self._past.prompt if self._past else None
        # Other engines' tokens, which this one continues from.
        self._known: list[int] = []
        # Empty for as long as this engine makes every token, and so their text too.
        self._choices: list[Choice] = []
        self._latest = self.blank_output()

    def resume(self) -> Iterator[RequestOutput]:
        """The outputs that the journal lists, unless they must be replayed. Raises Diverged."""
        if not self._past:
            return
        if self._past.prompt.checksum != self._checksum():
            raise Diverged("it made other tokens of the prompt")
        self._make_choices(self._past.steps)
        if self.can_continue:
            self._known = self._choices[0].trust_the_past()
            yield from self._new_outputs(0)
            if not self.is_finished() and self.remaining()[1].max_tokens == 0:
                raise Diverged("its --max-model-len is too low")

    def remaining(self) -> tuple[Any, SamplingParams]:
        """The prompt and the parameters with which an engine makes the rest of the stream."""
        if not self._known:
            return self._prompt, self._params
        params, count = copy.copy(self._params), len(self._known)
        params.max_tokens = params.max_tokens and max(0, params.max_tokens - count)
        params.min_tokens = max(0, params.min_tokens - count)
        params.stop, params.detokenize = [], False  # The Choice does both.
        token_ids = [*self._prompt["prompt_token_ids"], *self._known]
        return self._prompt | {"prompt_token_ids": token_ids}, params

    def to_replay(self) -> list[list[int]] | None:
        """For each choice, the tokens that the engine must generate first."""
        if not self._past or self.can_continue:
            return None
        steps, choices = self._past.steps, range(self._params.n)
        return [[t for s in steps if s.choice == index for t in s.token_ids] for index in choices]

    def add_first_token(
        self, token_id: int, ending: Ending | None, blank: RequestOutput
    ) -> RequestOutput:
        """Takes the token that a prefill worker sampled, and a blank output with the usage."""
        if self.remaining()[1].max_tokens == 1:
            ending = ending or Ending("length")
        if not self._choices:
            self._make_choices(())
        self._note_prompt(blank)
        self._known.append(token_id)
        self._choices[0].add([token_id], (), ending)
        (output,) = self._new_outputs(0)
        return output

    def add_output(self, output: RequestOutput) -> Iterator[RequestOutput]:
        """Takes an output of this engine, and gives those for the client. Raises Diverged."""
        if self._past and has_failed(output):
            raise Diverged("its engine failed")
        self._note_prompt(output)
        if not self._choices or has_failed(output):
            for part in output.outputs:
                self._note_step(part.index, part.token_ids, _ending_of(part))
            yield output
            return
        if self._known:  # The usage counts the prompt's tokens.
            output.prompt_token_ids = self._prompt["prompt_token_ids"]
        # Only an engine's first output has the prompt's logprobs.
        output.prompt_logprobs = output.prompt_logprobs or self._latest.prompt_logprobs
        self._latest = output
        for part in output.outputs:
            self._choices[part.index].add(part.token_ids, part.logprobs or (), _ending_of(part))
            yield from self._new_outputs(part.index)

    def is_finished(self) -> bool:
        """False while the engine makes the text, since it then ends the stream itself."""
        return bool(self._choices) and all(choice.finished for choice in self._choices)

    def blank_output(self) -> RequestOutput:
        text, token_ids = self._prompt.get("prompt"), self._prompt.get("prompt_token_ids")
        return RequestOutput("", text, token_ids, None, [], False)

    def _make_choices(self, steps: Iterable[JournalStep]) -> None:
        for index in range(self._params.n):
            detokenizer = new_detokenizer(self._engine, self._prompt, self._params)
            self._choices.append(Choice((s for s in steps if s.choice == index), detokenizer))

    def _new_outputs(self, index: int) -> Iterator[RequestOutput]:
        assert self._note
        for step in self._choices[index].steps():
            if step.is_new:
                self._note_step(index, step.token_ids, step.ending)
            part = CompletionOutput(index, step.text, step.token_ids, None, step.logprobs)
            if step.ending:
                part.finish_reason = step.ending.finish_reason
                part.stop_reason = step.ending.stop_reason
            output = copy.copy(self._latest)
            output.outputs, output.finished = [part], self.is_finished()
            for name in "cached_tokens", "cache_creation_tokens":
                noted = getattr(self._note, name) if self._note.HasField(name) else None
                setattr(output, f"num_{name}", noted)
            yield output

    def _note_prompt(self, first: RequestOutput) -> None:
        self._note = self._note or self._journal.notes.prompts.add(
            index=self._index,
            checksum=self._checksum(),
            cached_tokens=first.num_cached_tokens,
            cache_creation_tokens=getattr(first, "num_cache_creation_tokens", None),
        )

    def _note_step(self, choice: int, token_ids: list[int], ending: Ending | None) -> None:
        self._journal.notes.steps.append(journal_step(self._index, choice, token_ids, ending))

    def _checksum(self) -> int:
        return zlib.crc32(np.asarray(self._prompt.get("prompt_token_ids") or (), "<u4").tobytes())


def has_failed(output: RequestOutput) -> bool:
    return any(part.finish_reason == "error" for part in output.outputs)


def _ending_of(part: CompletionOutput) -> Ending | None:
    return Ending(part.finish_reason, part.stop_reason) if part.finish_reason else None
