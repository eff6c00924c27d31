"""Why a prompt left the usual path. These are the keys in /fleet and /metrics."""

from enum import StrEnum, auto


class Fallback(StrEnum):
    """A handoff was wanted, and failed."""

    NO_PREFILL_WORKER = auto()
    NO_COMPATIBLE_PREFILL_WORKER = auto()
    PREFILL_UNREACHABLE = auto()
    PREFILL_OVERLOADED = auto()
    PREFILL_TIMEOUT = auto()
    PREFILL_REFUSED = auto()
    PREFILL_FAILED = auto()
    CLAIM_FAILED = auto()
    IDENTITY_MISMATCH = auto()
    LAYOUT_MISMATCH = auto()
    PULL_FAILED = auto()
    CHECKSUM_MISMATCH = auto()
    NOT_CONFIRMED = auto()
    TRANSPORT_BROKEN = auto()


class LocalPrefill(StrEnum):
    """A handoff was skipped by choice."""

    SHORT_PROMPT = auto()
    CACHED_PROMPT = auto()
    PREFILL_SATURATED = auto()
    ENDED_AT_FIRST_TOKEN = auto()
    PROMPT_LOGPROBS = auto()
    MEDIA = auto()
    PROMPT_EMBEDS = auto()
    SEVERAL_CHOICES = auto()
    PREEMPTED = auto()
    NOT_PREFILLED = auto()
    TRUNCATED_PROMPT = auto()
    OTHER_ROUTE = auto()


class Migration(StrEnum):
    """How a decode worker went on with a prompt whose stream had lost another."""

    CONTINUED = auto()
    REPLAYED = auto()
    DIVERGED = auto()
