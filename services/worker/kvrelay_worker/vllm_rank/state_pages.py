"""Takes a recurrent state's page apart, into tensors that ranks each hold some heads of."""

import math
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

# The gated delta nets whose convolution is known to hold queries, keys and values, in that order.
_DELTA_NETS = {"QwenGatedDeltaNetAttention", "KimiGatedDeltaNetAttention", "KimiK3DeltaAttention"}


class Part(NamedTuple):
    """One of a layer's tensors, and how the tensor-parallel ranks share it."""

    view: torch.Tensor
    head_axis: int | None = None
    # Over all ranks. 0 if it is unknown how they share it.
    total_heads: int = 0


class _Channels(NamedTuple):
    """A run of a convolution's channels on one rank."""

    size: int
    total_heads: int


def state_parts(parts: list[torch.Tensor], spec: Any, name: str, config: VllmConfig) -> list[Part]:
    """A layer's tensors, less the convolution's rows for drafts, which prefill never fills."""
    states = _states(parts, spec)
    if not states:
        return [Part(part) for part in parts]
    convolution, *others = states
    shape, *_ = shapes_without_draft_room(spec, config.num_speculative_tokens)
    convolution = convolution[:, : shape[0]]
    if not (runs := _channels(spec, name, config)):
        return [Part(state) for state in (convolution, *others)]
    num_ranks = config.parallel_config.tensor_parallel_size
    axis = 1 if is_conv_state_dim_first() else 2
    views = convolution.split([run.size for run in runs], axis)
    (recurrent,) = others
    return [
        *(
            Part(view.unflatten(axis, (max(1, total // num_ranks), -1)), axis, total)
            for view, (_, total) in zip(views, runs, strict=True)
        ),
        Part(recurrent, 1, recurrent.shape[1] * num_ranks),
    ]


def shapes_without_draft_room(spec: Any, depth: int) -> tuple[tuple[int, ...], ...]:
    """The state's shapes, less the rows for drafts where those can be left out.

    Their place is known only for gated delta nets. With channels first, leaving them out would cut
    a page into many pieces.
    """
    (rows, *others), *rest = spec.shapes
    is_gated = getattr(spec, "mamba_type", None) and spec.mamba_type.name == "GDN_ATTN"
    if is_gated and not is_conv_state_dim_first():
        rows -= depth
    return ((rows, *others), *rest)


def _states(parts: list[torch.Tensor], spec: Any) -> list[torch.Tensor]:
    """A tensor for each of the spec's shapes. Empty if the page is laid out in an unknown way."""
    if [tuple(part.shape[1:]) for part in parts] == [tuple(shape) for shape in spec.shapes]:
        return parts  # As from vllm-ascend.
    if len(parts) > 1 or parts[0].element_size() > 1:
        return []
    pages = parts[0].flatten(1)
    alignment = getattr(spec, "state_alignment", None) or getattr(spec, "component_alignment", 1)
    states = []
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        states.append(pages[:, :size].view(dtype).unflatten(1, shape))
        pages = pages[:, size + -size % alignment :]
    return states


def _channels(spec: Any, name: str, config: VllmConfig) -> list[_Channels]:
    """The runs that vLLM shards a convolution by. Empty for any other kind of layer."""
    layer = config.compilation_config.static_forward_context.get(name)
    kinds = {kind.__name__ for kind in type(layer).__mro__}
    if [len(shape) for shape in spec.shapes] != [2, 3]:
        return []
    num_ranks = config.parallel_config.tensor_parallel_size
    num_heads, head_size, _ = spec.shapes[1]
    values = _Channels(num_heads * head_size, num_heads * num_ranks)
    key_count = (spec.shapes[0][not is_conv_state_dim_first()] - values.size) // 2
    if "MambaMixer2" in kinds:  # With one group, every rank has its B and C.
        groups = _Channels(key_count, layer.norm.n_groups)
        return [values, groups, groups]
    keys = _Channels(key_count, key_count * num_ranks)
    return [keys, keys, values] if kinds & _DELTA_NETS else []
