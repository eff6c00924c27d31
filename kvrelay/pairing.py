"""Whether a prefill worker's KV can serve a decode worker."""

from collections.abc import Iterator

from google.protobuf.message import Message

from kvrelay.v1.fleet_pb2 import Layout, Worker

# Layout fields that follow from others. A mismatch names one only if no other field differs.
_CONSEQUENCES = ("pages", "rows", "stops_short")


def mismatch(prefill: Worker, decode: Worker) -> str | None:
    """The first field that keeps the two workers from pairing, or None if they pair."""
    if field := next(_differences(prefill.identity, decode.identity), None):
        return f"identity.{field}"
    by_rows = not all(npu.stages_reads for npu in (*prefill.npu_devices, *decode.npu_devices))
    if field := layout_mismatch(prefill.layout, decode.layout, by_rows):
        return f"layout.{field}"
    return None if shared_transports(prefill, decode) else "transports"


def layout_mismatch(prefill: Layout, decode: Layout, by_rows: bool = False) -> str | None:
    """`by_rows`: one of the two can move only whole, equal rows of memory."""
    fields = [field for field in _differences(prefill, decode) if by_rows or field != "rows"]
    if "tensor_parallel_size" in fields:
        if not (prefill.num_kv_heads and decode.num_kv_heads) or "rows" in fields:
            return "tensor_parallel_size"
        fields.remove("tensor_parallel_size")
    if prefill.splits_by_token and decode.splits_by_token and "rows" not in fields:
        fields = [field for field in fields if field not in ("block_size", "group_block_sizes")]
    if "head_position" in fields and not (prefill.head_position and decode.head_position):
        fields.remove("head_position")  # With one head, the head axis's place has no effect.
    return min(fields, key=lambda field: field in _CONSEQUENCES, default=None)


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
