"""The reasons by which /fleet and /metrics count what did not go the usual way."""

from enum import StrEnum, auto


class Fallback(StrEnum):
    """Why a handoff that was wanted failed."""

    NO_PREFILL_WORKER = auto()
    NO_COMPATIBLE_PREFILL_WORKER = auto()
    PREFILL_AVOIDED = auto()
    PREFILL_UNREACHABLE = auto()
    PREFILL_OVERLOADED = auto()
    PREFILL_TIMEOUT = auto()
    PREFILL_REFUSED = auto()
    PREFILL_FAILED = auto()
    CLAIM_FAILED = auto()
    IDENTITY_MISMATCH = auto()
    LAYOUT_MISMATCH = auto()
    PIN_EXPIRED = auto()
    PULL_FAILED = auto()
    CHECKSUM_MISMATCH = auto()
    NOT_CONFIRMED = auto()
    TRANSPORT_BROKEN = auto()


class LocalPrefill(StrEnum):
    """Why a decode worker chose to compute a prompt itself, with no handoff."""

    SHORT_PROMPT = auto()
    CACHED_PROMPT = auto()
    PREFILL_SATURATED = auto()
    IN_PLACE = auto()
    ENDED_AT_FIRST_TOKEN = auto()
    PROMPT_LOGPROBS = auto()
    MEDIA = auto()
    PROMPT_EMBEDS = auto()
    SEVERAL_CHOICES = auto()
    BEAM_STEP = auto()
    PREEMPTED = auto()
    NOT_PREFILLED = auto()
    TRUNCATED_PROMPT = auto()
    OTHER_ROUTE = auto()


class FailedLoan(StrEnum):
    """Why a lender gave no loan. One whose pull fails is counted under that Fallback's name."""

    NOT_CACHED = auto()
    LENDER_BUSY = auto()
    LENDER_UNREACHABLE = auto()


class Migration(StrEnum):
    """The outcome when a decode worker takes over a request from another."""

    MOVED = auto()
    CONTINUED = auto()
    REPLAYED = auto()
    DIVERGED = auto()
