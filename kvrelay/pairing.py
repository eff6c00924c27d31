"""Whether a prefill worker's KV can serve a decode worker."""

import re
from collections.abc import Iterator, MutableSequence

from google.protobuf.message import Message

from kvrelay.v1.fleet_pb2 import Layout, Worker

# Layout fields that follow from others. A mismatch names one only if no other field differs.
_CONSEQUENCES = ("pages", "rows", "stops_short", "more_left_out")


def mismatch(prefill: Worker, decode: Worker) -> str | None:
    """The first field that keeps the two workers from pairing, or None if they pair."""
    if field := next(_differences(prefill.identity, decode.identity), None):
        return f"identity.{field}"
    by_rows = not all(npu.stages_reads for npu in (*prefill.npu_devices, *decode.npu_devices))
    if field := layout_mismatch(prefill.layout, decode.layout, by_rows):
        return f"layout.{field}"
    return None if shared_transports(prefill, decode) else "transports"


def kind_of(worker: Worker) -> bytes:
    """Equal for workers that serve the same models and pair with the same others."""
    kind = Worker(
        models=worker.models,
        adapters=worker.adapters,
        identity=worker.identity,
        layout=worker.layout,
        transports=worker.transports,
    )
    for npu in worker.npu_devices:
        kind.npu_devices.add(stages_reads=npu.stages_reads)
    return kind.SerializeToString(deterministic=True)


def value_of(worker: Worker, field: str) -> str:
    """The worker's value of a field that `mismatch` names, for a message."""
    value: object = worker
    for name in field.split("."):
        value = getattr(value, name, "")
    text = ",".join(map(str, value)) if isinstance(value, MutableSequence) else str(value)
    return re.sub("(?<=^[0-9a-f]{12})[0-9a-f]{52}$", "…", text) or "none"


def layout_mismatch(prefill: Layout, decode: Layout, by_rows: bool = False) -> str | None:
    """`by_rows`: one of the two can move only whole, equal rows of memory."""
    ignored = {"pages_without_drafter"} | (set() if by_rows else {"rows"})
    if lacks_drafter(prefill, decode) and prefill.pages == decode.pages_without_drafter:
        ignored |= {"pages", "page_format", "speculative_method"}
        if prefill.num_kv_heads == 1:  # Then only the drafter has heads to split.
            ignored.add("num_kv_heads")
    fields = [field for field in _differences(prefill, decode) if field not in ignored]
    if "tensor_parallel_size" in fields:
        if not (prefill.num_kv_heads and decode.num_kv_heads) or "rows" in fields:
            return "tensor_parallel_size"
        fields.remove("tensor_parallel_size")
    elif not (prefill.num_kv_heads and decode.num_kv_heads):
        # Whole pages move. The first release gives no count for some caches that now have one.
        fields = [field for field in fields if field != "num_kv_heads"]
    splits = prefill.splits_by_token and decode.splits_by_token and "rows" not in fields
    if splits or _blocks_agree(prefill, decode):
        fields = [field for field in fields if field not in ("block_size", "group_block_sizes")]
    if "head_position" in fields and not (prefill.head_position and decode.head_position):
        fields.remove("head_position")  # With one head, the head axis's place has no effect.
    return min(fields, key=lambda field: field in _CONSEQUENCES, default=None)


def lacks_drafter(prefill: Layout, decode: Layout) -> bool:
    """Whether decode's drafter must do without KV for the prompt, which only worsens its drafts."""
    return bool(decode.speculative_method and not prefill.speculative_method)


def _blocks_agree(prefill: Layout, decode: Layout) -> bool:
    """Whether the block sizes differ only in groups of which one side hands off a single block."""
    ours, theirs = prefill.group_block_sizes, decode.group_block_sizes
    if len(ours) != len(theirs) or 0 not in (*ours, *theirs):
        return False
    return all(a == b or 0 in (a, b) for a, b in zip(ours, theirs, strict=True))


def shared_transports(prefill: Worker, decode: Worker) -> list[str]:
    """The transports that both workers offer, best first."""
    return [name for name in decode.transports if name in prefill.transports]


def shares_adapter(prefill: Worker, decode: Worker, model: str | None) -> bool:
    """Whether both workers have equal files for the adapter `model`. True if decode lacks it."""
    name = model or ""
    return name not in decode.adapters or prefill.adapters.get(name) == decode.adapters[name]


def _differences(ours: Message, theirs: Message) -> Iterator[str]:
    if ours != theirs:
        names = [field.name for field in ours.DESCRIPTOR.fields]
        known = [name for name in names if getattr(ours, name) != getattr(theirs, name)]
        yield from known or ["a field of a later release"]
