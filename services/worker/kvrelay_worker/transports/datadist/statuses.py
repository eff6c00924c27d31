"""What to do about each of llm_datadist's status codes. They are compared by name."""

from enum import Enum, auto


class Action(Enum):
    """What a caller does after a status."""

    NONE = auto()
    # The call conflicted with another call: wait a little, and repeat it.
    RETRY = auto()
    # The link is missing or broken: make it again, and repeat the pull once.
    LINK = auto()
    # The link is dead, or half made: remove it on both sides. The next pull makes another.
    UNLINK = auto()
    # Repeating the call cannot help.
    FAIL = auto()
    # Not recoverable for this peer, until it restarts.
    GIVE_UP_PEER = auto()
    # Not recoverable for any peer, until this worker restarts.
    GIVE_UP = auto()


SUCCESS = "LLM_SUCCESS"
# Not the library's: it stands for a call of `link_clusters` that has not returned.
NO_ANSWER = "no answer"
_FIX = "the two workers' configuration needs mending"
_NETWORK = "check the network between the NPUs, and that their addresses are current"
_ACTIONS = {
    SUCCESS: (Action.NONE, ""),
    NO_ANSWER: (Action.FAIL, "the peer has left the handshake unfinished"),
    "LLM_TIMEOUT": (Action.UNLINK, "the link will be rebuilt"),
    "LLM_NOT_YET_LINK": (Action.LINK, "the peer has no link under its cluster id"),
    "LLM_ALREADY_LINK": (Action.UNLINK, "a stale link was in the way"),
    "LLM_LINK_FAILED": (Action.UNLINK, _NETWORK),
    "LLM_UNLINK_FAILED": (Action.UNLINK, _NETWORK),
    "LLM_NOTIFY_PROMPT_UNLINK_FAILED": (Action.UNLINK, _NETWORK),
    "LLM_PROCESSING_LINK": (Action.RETRY, "the link stayed busy"),
    "LLM_LINK_BUSY": (Action.RETRY, "the link stayed busy"),
    "LLM_PARAM_INVALID": (Action.FAIL, _FIX),
    "LLM_KV_CACHE_NOT_EXIST": (Action.FAIL, _FIX),
    "LLM_REPEAT_REQUEST": (Action.FAIL, _FIX),
    "LLM_FEATURE_NOT_ENABLED": (Action.FAIL, _FIX),
    "LLM_EXIST_LINK": (Action.FAIL, _FIX),
    "LLM_CLUSTER_NUM_EXCEED_LIMIT": (Action.FAIL, "an NPU has as many links as it can hold"),
    "LLM_OUT_OF_MEMORY": (Action.FAIL, "lower --gpu-memory-utilization"),
    "LLM_DEVICE_MEM_ERROR": (Action.FAIL, "the NPU reported a memory error"),
    "LLM_DEVICE_OUT_OF_MEMORY": (Action.FAIL, "lower --gpu-memory-utilization"),
    "LLM_WAIT_PROCESS_TIMEOUT": (Action.UNLINK, "the link will be rebuilt"),
    # The library's catch-all, which a closed socket or a peer's death gives too.
    "LLM_FAILED": (Action.LINK, "CANN's logs have the cause"),
    "LLM_ENGINE_FINALIZED": (Action.GIVE_UP, "keep CANN's logs, and restart this worker"),
    # These belong to calls that kvrelay does not make.
    **{
        f"LLM_{name}": (Action.FAIL, "CANN's logs have the cause")
        for name in (
            *("REQUEST_ALREADY_COMPLETED", "PREFIX_ALREADY_EXIST", "PREFIX_NOT_EXIST"),
            *("SEQ_LENOVERLIMIT", "NO_FREE_BLOCK", "BLOCKS_OUT_OF_MEMORY"),
        )
    },
}
# For LLM_SUSPECT_REMOTE_ERROR, LLM_UNKNOWN_ERROR, and any status that a later CANN adds.
_OTHERWISE = (Action.GIVE_UP_PEER, "keep CANN's logs, and restart the worker that it pulled from")


def action_for(status: str) -> Action:
    return _ACTIONS.get(status, _OTHERWISE)[0]


def explain(status: str) -> str:
    return f"{status}: {_ACTIONS.get(status, _OTHERWISE)[1]}"
