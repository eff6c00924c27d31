"""Carries a prompt's images, audio and video from a decode worker to a prefill worker.

They go as vLLM's processor made them, and not by URL, since what a URL gives can change.
"""

from typing import Any

from vllm.multimodal.inputs import MultiModalKwargsItem, PlaceholderRange
from vllm.v1 import serial_utils

from kvrelay.serving_api.limits import MAX_BODY_BYTES
from kvrelay.v1.worker_pb2 import MediaItem

_Content = tuple[MultiModalKwargsItem, PlaceholderRange]


class _Decoder(serial_utils.MsgpackDecoder):  # type: ignore[misc]
    """vLLM's decoder, made safe for a peer's bytes."""

    def ext_hook(self, code: int, data: memoryview) -> memoryview:
        """Accepts only raw bytes. vLLM's own hook unpickles, if a variable allows it."""
        if code != serial_utils.CUSTOM_TYPE_RAW_VIEW:
            raise ValueError("media may hold only tensors and numbers")
        return data


def pack(prompt: Any, num_tokens: int) -> list[MediaItem] | None:
    """Serializes a prompt's media. None unless all lie within `num_tokens`, and fit in a call."""
    items = []
    size_bytes = 0
    encoder = serial_utils.MsgpackEncoder()
    for modality, places in prompt["mm_placeholders"].items():
        columns = prompt["mm_hashes"][modality], prompt["mm_kwargs"][modality], places
        for content_hash, tensors, place in zip(*columns, strict=True):
            if tensors is None or place.offset + place.length > num_tokens:
                return None
            frames = encoder.encode((tensors, place))
            size_bytes += sum(memoryview(frame).nbytes for frame in frames)
            if size_bytes > MAX_BODY_BYTES:
                return None
            items.append(MediaItem(modality=modality, hash=content_hash, frames=map(bytes, frames)))
    return items


def unpack(items: list[MediaItem]) -> dict[str, Any]:
    """The fields that make a prompt of tokens a multimodal one."""
    fields: dict[str, Any] = {"mm_hashes": {}, "mm_kwargs": {}, "mm_placeholders": {}}
    for item in items:
        content = _Decoder(_Content, share_mem=False).decode(list(item.frames))
        for by_modality, value in zip(fields.values(), (item.hash, *content), strict=True):
            by_modality.setdefault(item.modality, []).append(value)
    return fields | {"type": "multimodal"}


def identity(prompt: Any) -> tuple[str, ...]:
    """What tells two prompts apart whose tokens are equal."""
    return tuple(value for values in prompt.get("mm_hashes", {}).values() for value in values)
