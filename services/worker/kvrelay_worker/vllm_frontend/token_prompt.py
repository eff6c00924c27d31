"""What a decode worker with its own engine knows of a prompt: one call of vLLM's `generate`."""

import functools
import time
from typing import Any

from vllm.sampling_params import SamplingParams

from kvrelay.v1.worker_pb2 import MediaItem
from kvrelay_worker.ascend.decode_only import why_no_prefill
from kvrelay_worker.kv.plan import tokens_left_out
from kvrelay_worker.local_prefill import PromptFacts
from kvrelay_worker.vllm_frontend import first_token, media
from kvrelay_worker.vllm_frontend.own_engine import OwnEngine
from kvrelay_worker.vllm_frontend.token_stream import TokenStream
from kvrelay_worker.vllm_sampling import needs_whole_prompt
from kvrelay_worker.vllm_versions import returns_routed_experts


class TokenPrompt:
    """The dispatcher's Prompt. It grows by each token that another engine has sampled."""

    def __init__(
        self,
        own: OwnEngine,
        stream: TokenStream,
        options: dict[str, Any],
        adapter: str,
        is_beam_step: bool,
        arrived_unix_s: float,
    ) -> None:
        """`options` are the other arguments that `generate` was called with."""
        self.stream = stream
        self.options = options
        self.arrived_unix_s = arrived_unix_s
        # The digest of its LoRA adapter. Empty: it has none.
        self.adapter = adapter
        # `is_valid` sets one of these. The parameters then have the model's generation config.
        self.checked_params: SamplingParams | None = None
        self.is_refused = False
        # When the first prefill worker to answer began to compute it, by the monotonic clock.
        self.prefill_began_s = 0.0
        self._own = own
        self.is_beam_step = is_beam_step
        self._hashes: list[int] = []

    @property
    def hashes(self) -> list[int]:
        """The hashes of its whole blocks, for the guess at the prefix cache."""
        prompt, _ = self.stream.remaining()
        num_blocks = len(prompt.get("prompt_token_ids") or ()) // self._own.guess.block_size
        if len(self._hashes) != num_blocks:
            self._hashes = self._own.hashes(prompt, self.adapter)
        return self._hashes

    def facts(self) -> PromptFacts:
        prompt, params = self.stream.remaining()
        config = self._own.client.vllm_config
        num_tokens = len(prompt.get("prompt_token_ids") or ())
        kind = prompt["type"]
        # A sequence that finds another in the prefix cache still computes their last block.
        can_share = bool(self._own.guess.max_blocks) and not why_no_prefill(config)
        return PromptFacts(
            num_tokens,
            self._own.guess.cached_tokens(self.hashes, num_tokens),
            tokens_left=max(1, tokens_left_out(self._own.worker.layout)),
            has_embeds=kind == "embeds",
            has_media=kind not in ("token", "embeds") and self._media is None,
            wants_prompt_logprobs=needs_whole_prompt(params) or returns_routed_experts(config),
            # Choices share one pull through the prefix cache.
            has_separate_choices=params.n > 1 and not can_share,
            is_beam_step=self.is_beam_step and can_share,
        )

    async def is_valid(self) -> bool:
        """Runs the checks that the engine runs on every request, and submits nothing."""
        engine = self._own.client
        tasks = await engine.get_supported_tasks()
        try:
            checked = engine.input_processor.process_inputs(
                self.options["request_id"],
                *self.stream.remaining(),
                supported_tasks=tasks,
                lora_request=self.options.get("lora_request"),
            )
        except Exception:
            self.is_refused = True
            return False
        self.checked_params = checked.sampling_params
        return True

    def prefill_fields(self) -> dict[str, Any]:
        """The fields of its PrefillRequest."""
        prompt, params = self.stream.remaining()
        # An unstreamed answer takes prefill's token only if that is its last. To drop any other
        # and sample again would favour endings, unless the choice is greedy.
        gains = self.stream.is_streamed or params.max_tokens == 1 or params.temperature == 0
        wants_token = gains and self.stream.can_continue
        return {
            "token_ids": prompt["prompt_token_ids"],
            "cache_salt": prompt.get("cache_salt"),
            "priority": self.options.get("priority"),
            "age_s": time.time() - self.arrived_unix_s,
            "is_interrupted": self.stream.has_tokens,
            "adapter": self.adapter,
            "media": self._media,
            "sampling": first_token.sampling_fields(params) if wants_token else None,
            "caller_keeps_s": self._own.guess.keeps_s() if self._own.worker.lends else None,
            # If prefill's token is the last, there is nothing to pull for.
            "pulls_ahead": self.most_tokens() > 1,
        }

    def most_tokens(self) -> int:
        """How many tokens may yet be generated after it."""
        prompt, params = self.stream.remaining()
        room = self._own.client.model_config.max_model_len - len(prompt["prompt_token_ids"])
        return int(min(params.max_tokens or room, room))

    @functools.cached_property
    def _media(self) -> list[MediaItem] | None:
        """Its media, packed for a prefill worker. None if it has none, or they cannot be sent."""
        prompt, _ = self.stream.remaining()
        if prompt["type"] != "multimodal":
            return None
        left_out = tokens_left_out(self._own.worker.layout)
        return media.pack(prompt, len(prompt["prompt_token_ids"]) - left_out)
