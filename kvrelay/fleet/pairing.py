"""Whether a prefill worker's KV can serve a decode worker."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping, MutableSequence

from google.protobuf.message import Message

from kvrelay.v1.fleet_pb2 import Layout, Worker

# Layout fields that follow from others. A mismatch names one only if no other field differs.
_CONSEQUENCES = ("pages", "stage_starts", "group_row_tokens", "stops_short", "more_left_out")
# These only say what a plan can bridge.
_ABILITIES = ("splits_by_head", "has_one_head", "splits_by_token", "pages_without_drafter")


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


def model_version(worker: Worker) -> str:
    """A short name for its weights and configuration. Workers of one version give one answer."""
    identity = worker.identity.SerializeToString(deterministic=True)
    return hashlib.sha256(identity).hexdigest()[:8] if identity else ""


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
    if prefill == decode:
        return None
    bridged = set(_ABILITIES)
    if lacks_drafter(prefill, decode) and prefill.pages == decode.pages_without_drafter:
        bridged |= {"pages", "page_format", "speculative_method"}
    if prefill.stage_starts and decode.stage_starts:
        bridged |= {"pipeline_parallel_size", "stage_starts"}
    has_one_head = prefill.has_one_head and decode.has_one_head
    has_context = prefill.context_parallel_size or decode.context_parallel_size
    if has_one_head or (prefill.splits_by_head and decode.splits_by_head and not has_context):
        bridged.add("tensor_parallel_size")
    if part_tokens(prefill, decode) is not None:
        bridged |= {"block_size", "group_block_sizes", "group_row_tokens"}
        if has_one_head:
            bridged |= {"context_parallel_size", "context_run_tokens"}
    if not (prefill.head_position and decode.head_position):
        bridged.add("head_position")  # With one head, the head axis's place has no effect.
    fields = [field for field in _differences(prefill, decode) if field not in bridged]
    causes = [field for field in fields if field not in _CONSEQUENCES]
    return next(iter(causes or fields), None)


def context_of(layout: Layout) -> tuple[int, int]:
    """Over how many ranks a block's tokens are dealt out, and in runs of what length."""
    return layout.context_parallel_size or 1, layout.context_run_tokens or 1


def part_tokens(prefill: Layout, decode: Layout) -> tuple[int, ...] | None:
    """For each group, the tokens in the largest parts that both layouts' blocks consist of.

    It is 0 where whole blocks match. The result is None if some group's cannot be cut.
    """
    layouts = prefill, decode
    if len(prefill.group_block_sizes) != len(decode.group_block_sizes):
        return None
    runs = [layout.context_run_tokens for layout in layouts]
    sizes = []
    for group in range(len(decode.group_block_sizes)):
        rows = {one.group_row_tokens[group] if one.group_row_tokens else 0 for one in layouts}
        blocks = {(one.group_block_sizes[group], context_of(one)) for one in layouts}
        if len(blocks) == len(rows) == 1:
            sizes.append(0)
            continue
        size = math.gcd(*rows, *runs)
        splits_rows = prefill.splits_by_token and decode.splits_by_token
        if 0 in rows or not (splits_rows or rows == {size}):
            return None
        sizes.append(size)
    return tuple(sizes)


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
