"""Leaves the room for drafts out of a recurrent state, so that two roles' drafts may differ."""

import math
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first


def without_draft_room(parts: list[torch.Tensor], spec: Any, depth: int) -> list[torch.Tensor]:
    """A layer's tensors, less its convolution's last `depth` rows, which prefill never fills."""
    if not _leaves_out(spec, depth):
        return parts
    rows, _ = spec.shapes[0]
    if len(parts) > 1:  # vllm-ascend gives each part of the state a tensor of its own.
        return [parts[0][:, : rows - depth], *parts[1:]]
    pages = parts[0].flatten(1)
    size = math.prod(spec.shapes[0]) * spec.dtypes[0].itemsize // pages.element_size()
    return [pages[:, : size // rows * (rows - depth)], pages[:, size:]]


def shapes_without_draft_room(spec: Any, depth: int) -> tuple[tuple[int, ...], ...]:
    """The shapes of what `without_draft_room` leaves of a state."""
    (rows, *others), *rest = spec.shapes
    if _leaves_out(spec, depth):
        rows -= depth
    return ((rows, *others), *rest)


def _leaves_out(spec: Any, depth: int) -> bool:
    """Whether the state has rows for drafts that can be left out.

    Their place is known only for gated delta nets. With channels first, leaving them out would cut
    a page into many pieces.
    """
    is_gated = getattr(spec, "mamba_type", None) and spec.mamba_type.name == "GDN_ATTN"
    return bool(depth and is_gated) and not is_conv_state_dim_first()
