"""Decides whether a decode engine should prefill a prompt itself, and not ask for a handoff."""

from dataclasses import dataclass

from kvrelay.fleet.reasons import LocalPrefill


@dataclass(frozen=True)
class PromptFacts:
    """All that the decision depends on. Each adapter reads these from its own form of a request."""

    num_tokens: int
    # A guess at how many of them the decode engine has in its prefix cache.
    cached_tokens: int = 0
    # How many of the last ones decode computes even after a handoff.
    tokens_left: int = 1
    # A handoff's digest cannot vouch for embeddings.
    has_embeds: bool = False
    # It has media that a prefill worker cannot be given.
    has_media: bool = False
    # It wants something of every prompt token, which only the engine that computes them has.
    wants_prompt_logprobs: bool = False
    # It has several choices, and they have no way to share one pull.
    has_separate_choices: bool = False
    # It is a later step of a beam search, and so one token longer than a prompt that ran here.
    is_beam_step: bool = False
    # Where it is cut can depend on max_tokens, which differs between two attached servers.
    is_truncated: bool = False
    # Its route does not pass `kv_transfer_params` on to an attached server's connector.
    is_other_route: bool = False


@dataclass(frozen=True)
class Policy:
    """When a decode worker may compute a prompt itself."""

    # None: it follows from the prefill worker's speed.
    min_remote_tokens: int | None
    # Whether it may after every handoff has failed.
    recomputes: bool
    # If set, its engine must never compute more than a prompt's last token, for this reason.
    why_no_prefill: str = ""

    @property
    def needs_prefill_worker(self) -> bool:
        """Whether a fleet with none is amiss. If not, prompts are simply computed in place."""
        return self.min_remote_tokens == 0 or not self.recomputes

    @classmethod
    def of(
        cls, min_remote_tokens: int | None, on_failure: str, why_no_prefill: str = ""
    ) -> "Policy":
        """The policy that --min-remote-tokens and --on-handoff-failure ask for."""
        if why_no_prefill:
            return cls(min_remote_tokens=0, recomputes=False, why_no_prefill=why_no_prefill)
        return cls(min_remote_tokens, recomputes=on_failure == "recompute")


def local_reason(prompt: PromptFacts, min_remote_tokens: int = 0) -> LocalPrefill | None:
    """Why the prompt should be computed here, or None to hand it off.

    With no minimum, every prompt that can be handed off is.
    """
    min_tokens = max(prompt.tokens_left + 1, min_remote_tokens)
    reasons = {
        LocalPrefill.OTHER_ROUTE: prompt.is_other_route,
        LocalPrefill.PROMPT_EMBEDS: prompt.has_embeds,
        LocalPrefill.MEDIA: prompt.has_media,
        LocalPrefill.PROMPT_LOGPROBS: prompt.wants_prompt_logprobs,
        LocalPrefill.SEVERAL_CHOICES: prompt.has_separate_choices,
        LocalPrefill.BEAM_STEP: prompt.is_beam_step,
        LocalPrefill.TRUNCATED_PROMPT: prompt.is_truncated,
        LocalPrefill.SHORT_PROMPT: prompt.num_tokens < min_tokens,
        LocalPrefill.CACHED_PROMPT: prompt.num_tokens - prompt.cached_tokens < min_remote_tokens,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
