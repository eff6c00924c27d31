"""Joins the tokens that several engines sampled for one prompt into one stream of vLLM's outputs.

A stream's first tokens may come from a prefill worker, or from another decode worker. If the
sampling parameters allow it, this engine *continues*: it gets those tokens as a part of its prompt.
If not, it *replays*: `engine/replay.py` makes it generate them again. Every token is noted in the
journal, for the worker after this one.
"""

import copy
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from kvrelay.fleet.reasons import Migration
from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay.v1.journal_pb2 import JournalPrompt
from kvrelay_worker.frontend.migration.choice import Choice, Ending, note_step
from kvrelay_worker.frontend.migration.journal import Diverged, Journal, Past
from kvrelay_worker.vllm_frontend.detokenizer import new_detokenizer
from kvrelay_worker.vllm_sampling import can_continue


class TokenStream:
    """One prompt's tokens from every engine, and the outputs that its client gets of them.

    An unstreamed prompt has one too. It has a single output, even if the request has moved.
    """

    def __init__(
        self, engine: EngineClient, journal: Journal, prompt: Any, params: SamplingParams
    ) -> None:
        self.is_streamed = params.output_kind is RequestOutputKind.DELTA
        self._tokenizer = engine.renderer.tokenizer
        self._prompt = prompt
        self.params = params
        self.can_continue = (
            (self.is_streamed or params.output_kind is RequestOutputKind.FINAL_ONLY)
            and prompt["type"] == "token"
            and can_continue(engine.vllm_config, params)
        )
        # An unstreamed answer that cannot be continued starts afresh on another worker.
        self._journal = journal if self.is_streamed or self.can_continue else Journal()
        self._index = self._journal.next_prompt()
        # What `resume` has taken from the journal.
        self._past: Past | None = None
        self._num_past_steps = 0
        self.num_past_tokens = 0
        self.migration: Migration | None = None
        # The journal's note on the prompt, from its first output on.
        self._note: JournalPrompt | None = None
        # Of an unstreamed answer that several engines make: all of it so far.
        self._whole = CompletionOutput(0, "", [], None, None)
        # Other engines' tokens, which this one continues from.
        self._known: list[int] = []
        # Empty for as long as this engine makes every token, and so their text too.
        self._choices: list[Choice] = []
        self._latest = self.blank_output()

    @property
    def has_tokens(self) -> bool:
        """Whether another engine has sampled some, so that its client now waits in mid-answer."""
        return bool(self._known or self.num_past_tokens)

    def resume(self) -> Iterator[RequestOutput]:
        """The journal's new outputs, unless they must be replayed. Raises Diverged."""
        if not (past := self._journal.pasts.get(self._index)):
            return
        if past.prompt.checksum != self._checksum():
            if self.is_streamed:
                raise Diverged("it made other tokens of the prompt")
            # An unstreamed answer starts afresh here, and cannot move again.
            self._journal = Journal()
            self.can_continue = False
            return
        self._past = past
        self._note = past.prompt
        self.migration = Migration.CONTINUED if self.can_continue else Migration.REPLAYED
        steps = past.steps[self._num_past_steps :]
        self._num_past_steps = len(past.steps)
        self.num_past_tokens += sum(len(step.token_ids) for step in steps)
        self._make_choices()
        for index, choice in enumerate(self._choices):
            choice.expect(step for step in steps if step.choice == index)
        if self.can_continue:
            self._known += self._choices[0].add_journaled_tokens()
            yield from self._new_outputs(0)
            if not self.is_finished() and self.remaining()[1].max_tokens == 0:
                raise Diverged("its --max-model-len is too low")

    def remaining(self, takes_token: bool = False) -> tuple[Any, SamplingParams]:
        """The prompt and the parameters with which an engine makes the rest of the stream.

        With `takes_token`, the connector will add prefill's token to that prompt.
        """
        count = len(self._known) + takes_token
        if not count:
            return self._prompt, self.params
        params = copy.copy(self.params)
        params.max_tokens = params.max_tokens and max(0, params.max_tokens - count)
        params.min_tokens = max(0, params.min_tokens - count)
        # The Choice detokenizes and looks for stop strings, as the tokens come.
        params.stop = []
        params.detokenize = False
        params.output_kind = RequestOutputKind.DELTA
        token_ids = [*self._prompt["prompt_token_ids"], *self._known]
        return self._prompt | {"prompt_token_ids": token_ids}, params

    def handoff(self) -> Handoff | None:
        """The KV of `remaining`'s prompt, if the worker before this one has pinned it."""
        handoff = self._past.handoff if self._past and self.can_continue else None
        num_tokens = len(self._prompt.get("prompt_token_ids") or ()) + len(self._known)
        return handoff if handoff and handoff.num_tokens >= num_tokens - 1 else None

    def can_move(self) -> bool:
        """Whether another worker could continue it now.

        A stream must have had its first output, which lets the next worker check the prompt.
        """
        return self.can_continue and (self._note is not None or not self.is_streamed)

    def to_replay(self) -> list[list[int]] | None:
        """For each choice, the tokens that the engine must generate first."""
        if not self._past or self.can_continue:
            return None
        steps = self._past.steps
        choices = range(self.params.n)
        return [[t for s in steps if s.choice == index for t in s.token_ids] for index in choices]

    def ends_at(self, token_id: int) -> bool:
        """Whether `max_tokens` or a stop string would make this next token the last."""
        if self._has_one_token_left():
            return True
        if not self.params.stop:
            return False
        trial = self._new_choice()
        trial.add([*self._known, token_id], (), None)
        return any(step.ending for step in trial.steps())

    def add_first_token(
        self, token_id: int, ending: Ending | None, blank: RequestOutput
    ) -> RequestOutput:
        """Adds the token that prefill sampled, and returns its output. `blank` has the usage."""
        if self._has_one_token_left():
            ending = ending or Ending("length")
        self._make_choices()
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

    def add_stop(self, output: RequestOutput, handoff: Handoff | None) -> Iterator[RequestOutput]:
        """Takes the last output of an engine that was stopped, for the request to move."""
        output.outputs[0].finish_reason = None
        output.finished = False
        if handoff:
            self._journal.notes.handoffs[self._index].CopyFrom(handoff)
        is_text_ours = bool(self._choices)
        for passed in self.add_output(output):
            # The engine's text has what it was holding back, such as half of a character.
            if is_text_ours:
                yield passed

    def is_finished(self) -> bool:
        """Whether every choice has ended. Always false while the engine makes the text itself."""
        return bool(self._choices) and all(choice.finished for choice in self._choices)

    def blank_output(self) -> RequestOutput:
        """An output that has the prompt, and no tokens."""
        text = self._prompt.get("prompt")
        token_ids = self._prompt.get("prompt_token_ids")
        return RequestOutput("", text, token_ids, None, [], False)

    def _has_one_token_left(self) -> bool:
        return bool(self.params.max_tokens == len(self._known) + 1)

    def _new_choice(self) -> Choice:
        return Choice(new_detokenizer(self._tokenizer, self._prompt, self.params))

    def _make_choices(self) -> None:
        while len(self._choices) < self.params.n:
            self._choices.append(self._new_choice())

    def _new_outputs(self, index: int) -> Iterator[RequestOutput]:
        assert self._note
        for step in self._choices[index].steps():
            if step.is_new:
                self._note_step(index, step.token_ids, step.ending)
            part = CompletionOutput(index, step.text, step.token_ids, None, step.logprobs)
            if not self.is_streamed:
                part = self._whole
                part.text += step.text
                part.token_ids += step.token_ids
                if not step.ending:
                    continue
            if step.ending:
                part.finish_reason = step.ending.finish_reason
                part.stop_reason = step.ending.stop_reason
            output = copy.copy(self._latest)
            output.outputs = [part]
            output.finished = self.is_finished()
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
        note_step(self._journal.notes, self._index, choice, token_ids, ending)

    def _checksum(self) -> int:
        token_ids = self._prompt.get("prompt_token_ids") or ()
        return zlib.crc32(struct.pack(f"<{len(token_ids)}I", *token_ids))


def has_failed(output: RequestOutput) -> bool:
    return any(part.finish_reason == "error" for part in output.outputs)


def _ending_of(part: CompletionOutput) -> Ending | None:
    return Ending(part.finish_reason, part.stop_reason) if part.finish_reason else None
