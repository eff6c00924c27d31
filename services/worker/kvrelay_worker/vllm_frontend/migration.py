"""One prompt of a stream: notes its outputs in the journal, or goes on from where that ends."""

import copy
import secrets
import zlib
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Any

import numpy as np
from vllm.engine.protocol import EngineClient
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.reasons import Migration
from kvrelay_worker.frontend.journal import Diverged, Journal, Past
from kvrelay_worker.frontend.retrace import Ending, Retrace, journal_step
from kvrelay_worker.vllm_frontend.continuation import (
    Outputs,
    blank_output,
    can_continue,
    completion_of,
    continued,
    ending_of,
)
from kvrelay_worker.vllm_versions import new_detokenizer

# Takes a prompt in vLLM's form.
Run = Callable[[Any, SamplingParams], Outputs]


class StreamedPrompt:
    def __init__(
        self, engine: EngineClient, journal: Journal, prompt: Any, params: SamplingParams, run: Run
    ) -> None:
        self._engine = engine
        self._journal = journal
        self._index, self._past = journal.next_prompt()
        self._prompt = prompt
        self._run = run
        self._continues = can_continue(engine, prompt, params)
        self._params = copy.copy(params)
        self._seed: int | None = None
        if not self._continues and params.temperature and params.seed is None:
            # A replay could not retrace what was drawn without a seed.
            self._seed = self._past.prompt.seed if self._past else secrets.randbits(31)
            self._params.seed = self._seed

    def outputs(self, count: Callable[[Migration], None]) -> Outputs:
        """Raises Diverged."""
        return self._resume(self._past, count) if self._past else self._begin()

    async def _begin(self) -> Outputs:
        is_first = True
        async with aclosing(self._run(self._prompt, self._params)) as outputs:
            async for output in outputs:
                if is_first:
                    is_first = False
                    self._journal.notes.prompts.add(
                        index=self._index,
                        checksum=self._checksum(),
                        seed=self._seed,
                        cached_tokens=output.num_cached_tokens,
                        cache_creation_tokens=getattr(output, "num_cache_creation_tokens", None),
                    )
                for choice in output.outputs:
                    self._note(choice.index, choice.token_ids, ending_of(choice))
                yield output

    async def _resume(self, past: Past, count: Callable[[Migration], None]) -> Outputs:
        how = Migration.CONTINUED if self._continues else Migration.REPLAYED
        try:
            if past.prompt.checksum != self._checksum():
                raise Diverged("it made other tokens of the prompt")
            async with aclosing(self._retrace(past)) as outputs:
                async for output in outputs:
                    yield output
        except Diverged:
            count(Migration.DIVERGED)
            raise
        count(how)

    async def _retrace(self, past: Past) -> Outputs:
        prompt, params = self._prompt, self._params
        choices = [
            Retrace(
                (step for step in past.steps if step.choice == index),
                new_detokenizer(self._engine, prompt, params),
            )
            for index in range(params.n)
        ]
        latest = blank_output(prompt)
        if self._continues:
            sent = choices[0].trust_the_past()
            for output in self._outputs(past, latest, choices, 0):
                yield output
            if choices[0].finished:
                return
            if params.max_tokens is not None and params.max_tokens <= len(sent):
                raise Diverged("its --max-model-len is too low")
            prompt, params = continued(prompt, params, sent)
        async with aclosing(self._run(prompt, params)) as outputs:
            async for new in outputs:
                # The usage counts the prompt's tokens, and only a first output has their logprobs.
                if self._continues:
                    new.prompt_token_ids = latest.prompt_token_ids
                new.prompt_logprobs, latest = new.prompt_logprobs or latest.prompt_logprobs, new
                for part in new.outputs:
                    if part.finish_reason == "error":
                        raise Diverged("its engine failed")
                    choices[part.index].add(part.token_ids, part.logprobs or (), ending_of(part))
                    for output in self._outputs(past, latest, choices, part.index):
                        yield output
                if all(choice.finished for choice in choices):
                    return

    def _outputs(
        self, past: Past, latest: RequestOutput, choices: list[Retrace], index: int
    ) -> Iterator[RequestOutput]:
        for step in choices[index].steps():
            if step.is_new:
                self._note(index, step.token_ids, step.ending)
            output = copy.copy(latest)
            output.outputs = [completion_of(index, step)]
            output.finished = all(choice.finished for choice in choices)
            for name in "cached_tokens", "cache_creation_tokens":
                noted = getattr(past.prompt, name) if past.prompt.HasField(name) else None
                setattr(output, f"num_{name}", noted)
            yield output

    def _note(self, choice: int, token_ids: list[int], ending: Ending | None) -> None:
        self._journal.notes.steps.append(journal_step(self._index, choice, token_ids, ending))

    def _checksum(self) -> int:
        return zlib.crc32(np.asarray(self._prompt.get("prompt_token_ids") or (), "<u4").tobytes())
