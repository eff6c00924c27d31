"""What each rank tells the scheduler at start-up, and the worker's description made from it.

The layout is of the whole model, so it does not show how a pipeline has split that.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import Layout, Worker
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports.base import Registration

_MAX_VALUE_LENGTH = 80


@dataclass(frozen=True)
class Layer:
    """One layer that keeps KV, on one rank."""

    name: str
    # Its place in the model. None if its name does not tell.
    number: int | None
    is_drafters: bool
    is_recurrent: bool
    backend: str
    # For Layout.meaning.
    meaning: dict[str, str]
    # Empty if it uses another layer's KV.
    tensors: list[CacheTensor]


@dataclass(frozen=True)
class RankInfo:
    """One rank's cache, and where its transports serve blocks."""

    # Without the fields that follow from the layers.
    layout: Layout
    layers: list[Layer]
    # By transport, best first.
    registrations: dict[str, Registration]


def combine_ranks(ranks: Sequence[RankInfo]) -> Worker:
    """The fields of a worker that its ranks decide. Raises SetupError if they disagree."""
    size = ranks[0].layout.tensor_parallel_size
    layouts = [_layout(ranks[0].layout, [r.layers for r in ranks[n::size]]) for n in range(size)]
    if any(layout != layouts[0] for layout in layouts):
        raise SetupError("the ranks' KV caches are laid out differently")
    names = [name for name in ranks[0].registrations if all(name in r.registrations for r in ranks)]
    registrations = [rank.registrations[name] for name in names for rank in ranks]
    return Worker(
        layout=layouts[0],
        transports=names,
        data_endpoints=[r.endpoint for r in registrations if r.endpoint],
        npu_devices=[r.device for r in registrations if r.device],
    )


def _layout(common: Layout, stages: list[list[Layer]]) -> Layout:
    layers = list(itertools.chain(*stages))
    own = [layer for layer in layers if not layer.is_drafters]
    tensors = [tensor for layer in layers for tensor in layer.tensors]
    attending = [t for layer in layers if not layer.is_recurrent for t in layer.tensors]
    positions = {tensor.head_position for tensor in attending} - {0}
    layout = Layout()
    layout.CopyFrom(common)
    layout.stage_starts.extend(_stage_starts(stages))
    layout.page_format = _page_format(common, layers)
    # If a plan cannot tell which stage has a layer, the two workers' stages must be equal.
    parts = [layers] if layout.stage_starts else stages
    layout.pages = _pages(common, parts)
    if common.speculative_method:
        without = [[layer for layer in part if not layer.is_drafters] for part in parts]
        layout.pages_without_drafter = _pages(common, without)
    layout.head_position = max(positions, default=0)
    layout.splits_by_head = all(tensor.total_heads for tensor in tensors) and len(positions) <= 1
    layout.has_one_head = all(tensor.total_heads == 1 for tensor in tensors)
    layout.splits_by_token = all(t.token_axis is not None for t in tensors if t.row_tokens)
    meaning = dict(common.meaning) | _meaning(own)
    if len(positions) > 1:
        meaning["head_positions"] = _hash(sorted((t.name, t.head_position) for t in attending))
    for group in range(len(common.group_block_sizes)):
        sizes = {tensor.row_tokens for tensor in tensors if tensor.group == group}
        layout.group_row_tokens.append(max(sizes) if len(sizes) == 1 else 0)
        if len(sizes) > 1:
            meaning["row_tokens"] = _hash(sorted((t.name, t.row_tokens) for t in tensors))
    layout.meaning.update({name: _short(value) for name, value in meaning.items()})
    return layout


def _stage_starts(stages: list[list[Layer]]) -> list[int]:
    """Empty unless each stage's layers follow the last one's, with any drafter at the end."""
    starts = [0]
    for before, after in itertools.pairwise(stages):
        earlier = [layer.number for layer in before if layer.number is not None]
        own = [layer for layer in after if not layer.is_drafters]
        later = [layer.number for layer in own if layer.number is not None]
        is_numbered = 0 < len(earlier) == len(before) and 0 < len(later) == len(own)
        if not is_numbered or max(earlier) >= min(later) or any(x.is_drafters for x in before):
            return []
        starts.append(min(later))
    return starts


def _page_format(common: Layout, layers: list[Layer]) -> str:
    return "/".join([common.page_format, *sorted({layer.backend for layer in layers})])


def _pages(common: Layout, stages: list[list[Layer]]) -> str:
    """A digest of each tensor's layout and of what packs it."""
    texts = [
        sorted(layer.backend + tensor.page_text() for layer in layers for tensor in layer.tensors)
        for layers in stages
    ]
    return hashlib.sha256(repr((common.page_format, texts)).encode()).hexdigest()


def _meaning(layers: list[Layer]) -> dict[str, str]:
    """Each field's values over the layers, and if they differ a hash of which layer has which."""
    by_field: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in layers:
        for field, value in layer.meaning.items():
            by_field[field][layer.name] = value
    meaning = {}
    for field, values in by_field.items():
        distinct = sorted(set(values.values()))
        which = f" #{_hash(sorted(values.items()))}" if len(distinct) > 1 else ""
        meaning[field] = " or ".join(distinct) + which
    return meaning


def _short(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}… #{_hash(text)}"


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
