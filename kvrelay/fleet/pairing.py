"""Whether a prefill worker's KV can serve a decode worker."""

import re
from collections.abc import Iterator, Mapping, MutableSequence

from google.protobuf.message import Message

from kvrelay.v1.fleet_pb2 import Layout, Worker

# Layout fields that follow from others. A mismatch names one only if no other field differs.
_CONSEQUENCES = ("pages", "stops_short", "more_left_out")


def mismatch(prefill: Worker, decode: Worker) -> str | None:
    """The first field that keeps the two workers from pairing, or None if they pair."""
    if prefill.protocol_version != decode.protocol_version:
        return "protocol_version"
    if field := next(_differences(prefill.identity, decode.identity), None):
        return f"identity.{field}"
    if field := layout_mismatch(prefill.layout, decode.layout):
        return f"layout.{field}"
    return None if shared_transports(prefill, decode) else "transports"


def kind_of(worker: Worker) -> bytes:
    """A key that is equal for workers that serve the same models and pair with the same others."""
    kind = Worker(
        protocol_version=worker.protocol_version,
        models=worker.models,
        adapters=worker.adapters,
        identity=worker.identity,
        layout=worker.layout,
        transports=worker.transports,
    )
    return kind.SerializeToString(deterministic=True)


def value_of(worker: Worker, field: str) -> str:
    """The worker's value of a field that `mismatch` names, for a message."""
    value: object = worker
    for name in field.split("."):
        value = value.get(name, "") if isinstance(value, Mapping) else getattr(value, name, "")
    text = ",".join(map(str, value)) if isinstance(value, MutableSequence) else str(value)
    # A SHA-256 is cut to its first 12 digits.
    return re.sub("(?<=^[0-9a-f]{12})[0-9a-f]{52}$", "…", text) or "none"


def layout_mismatch(prefill: Layout, decode: Layout) -> str | None:
    """The first field that keeps decode from using KV in prefill's layout, or None."""
    ignored = {"pages_without_drafter"}
    if lacks_drafter(prefill, decode) and prefill.pages == decode.pages_without_drafter:
        ignored |= {"pages", "page_format", "speculative_method"}
        if prefill.num_kv_heads == 1:  # Then only the drafter has heads to split.
            ignored.add("num_kv_heads")
    fields = [field for field in _differences(prefill, decode) if field not in ignored]
    if "tensor_parallel_size" in fields:
        if not (prefill.num_kv_heads and decode.num_kv_heads):
            return "tensor_parallel_size"
        fields.remove("tensor_parallel_size")
    # Where every group hands off one block, `block_size` is only the first group's own.
    if (prefill.splits_by_token and decode.splits_by_token) or "group_block_sizes" not in fields:
        fields = [field for field in fields if field not in ("block_size", "group_block_sizes")]
    if "head_position" in fields and not (prefill.head_position and decode.head_position):
        fields.remove("head_position")  # With one head, the head axis's place has no effect.
    causes = [field for field in fields if field not in _CONSEQUENCES]
    return next(iter(causes or fields), None)


def lacks_drafter(prefill: Layout, decode: Layout) -> bool:
    """Whether decode's drafter must do without KV for the prompt, which only worsens its drafts."""
    return bool(decode.speculative_method and not prefill.speculative_method)


def shared_transports(prefill: Worker, decode: Worker) -> list[str]:
    """The transports that both workers offer, best first."""
    return [name for name in decode.transports if name in prefill.transports]


def shares_adapter(prefill: Worker, decode: Worker, model: str | None) -> bool:
    """Whether both workers have equal files for the adapter `model`. True if decode lacks it."""
    name = model or ""
    return name not in decode.adapters or prefill.adapters.get(name) == decode.adapters[name]


def _differences(ours: Message, theirs: Message) -> Iterator[str]:
    """The names of the fields that differ. A map gives "name.key" for each key that does."""
    if ours != theirs:
        for name in (field.name for field in ours.DESCRIPTOR.fields):
            one = getattr(ours, name)
            other = getattr(theirs, name)
            if isinstance(one, Mapping):
                keys = sorted({*one, *other})
                yield from (f"{name}.{key}" for key in keys if one.get(key) != other.get(key))
            elif one != other:
                yield name
