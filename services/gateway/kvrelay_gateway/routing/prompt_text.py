"""Picks from a body's messages what vLLM puts in the prompt. No I/O.

Clients send more than that, and change it from turn to turn. Claude Code has a new billing header
in each request, and moves its `cache_control` marks, for which it turns a text into a list.
"""

from collections.abc import Iterable

import msgspec

_ABSENT = msgspec.Raw()
_LIST = ord("[")
_USER = b'"user"'
# vLLM drops a text that starts so.
_BILLING_HEADER = b'"x-anthropic-billing-header'
# Messages, their parts, and the parts of a tool's result.
_MAX_DEPTH = 3


class _Item(msgspec.Struct, gc=False):
    """A message, a part of one, or a tool, on any route. Its other fields are skipped."""

    content: msgspec.Raw = _ABSENT
    text: msgspec.Raw = _ABSENT
    role: msgspec.Raw = _ABSENT
    name: msgspec.Raw = _ABSENT
    # Reasoning.
    thinking: msgspec.Raw = _ABSENT
    reasoning: msgspec.Raw = _ABSENT
    # A tool.
    function: msgspec.Raw = _ABSENT
    description: msgspec.Raw = _ABSENT
    parameters: msgspec.Raw = _ABSENT
    input_schema: msgspec.Raw = _ABSENT
    # A call of one, and its result.
    tool_calls: msgspec.Raw = _ABSENT
    arguments: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    output: msgspec.Raw = _ABSENT
    # Media.
    source: msgspec.Raw = _ABSENT
    image_url: msgspec.Raw = _ABSENT
    video_url: msgspec.Raw = _ABSENT
    audio_url: msgspec.Raw = _ABSENT
    input_audio: msgspec.Raw = _ABSENT
    uuid: msgspec.Raw = _ABSENT


_read_items = msgspec.json.Decoder(list[_Item]).decode


class PromptText:
    """The JSON values that make up a prompt, in order. None is parsed or copied."""

    def __init__(self, fields: Iterable[msgspec.Raw], is_read_closely: bool) -> None:
        self.parts: list[memoryview] = []
        # The parts up to the end of the user's first message, which every later turn repeats.
        self.opening: list[memoryview] = []
        for field in filter(None, fields):
            self._add(memoryview(field), _MAX_DEPTH * is_read_closely)

    def _add(self, value: memoryview, depth_left: int) -> None:
        if depth_left and value[0] == _LIST:
            try:
                items = _read_items(value)
            except msgspec.ValidationError:  # Such as token ids.
                self.parts.append(value)
            else:
                for item in items:
                    self._add_item(item, depth_left - 1)
        elif value[: len(_BILLING_HEADER)] != _BILLING_HEADER:
            self.parts.append(value)

    def _add_item(self, item: _Item, depth_left: int) -> None:
        content, text, *others = msgspec.structs.astuple(item)
        self.parts += map(memoryview, filter(None, others))
        for value in filter(None, (text, content)):
            self._add(memoryview(value), depth_left)
        if not self.opening and memoryview(item.role) == _USER:
            self.opening = self.parts.copy()
