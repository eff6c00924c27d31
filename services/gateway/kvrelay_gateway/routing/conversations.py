"""Keeps each conversation on one version of its model, while several versions serve. No I/O."""

from array import array
from collections.abc import Collection

from kvrelay_gateway.routing.prefix import Prefix

# A conversation is forgotten once a row's length of later ones have fallen into its row.
_NUM_ROWS = 1 << 17
_ROW_LENGTH = 8


class Conversations:
    """The model version that last answered each conversation, whichever gateway it came through.

    It is a table of 4 MiB. A dict's keys, which last long, would lie among those of the workers'
    prefix memories, and keep a dead worker's memory from going back to the system.
    """

    def __init__(self) -> None:
        # Each row has its latest first.
        self._marks = array("I", [0]) * (_NUM_ROWS * _ROW_LENGTH)

    def note(self, conversation: int, version: str) -> None:
        if not conversation:
            return
        mark = _mark(conversation, version)
        start, row = self._row_of(conversation)
        del row[row.index(mark) if mark in row else -1]
        row.insert(0, mark)
        self._marks[start : start + _ROW_LENGTH] = row

    def version_of(self, prefix: Prefix, versions: Collection[str]) -> str | None:
        """Which of them answered this conversation, or else a prompt that this one extends."""
        for key in filter(None, (prefix.conversation, *reversed(prefix.hashes))):
            _, row = self._row_of(key)
            if known := [version for version in versions if _mark(key, version) in row]:
                return min(known, key=lambda version: row.index(_mark(key, version)))
        return None

    def _row_of(self, conversation: int) -> tuple[int, "array[int]"]:
        start = conversation % _NUM_ROWS * _ROW_LENGTH
        return start, self._marks[start : start + _ROW_LENGTH]


def _mark(conversation: int, version: str) -> int:
    return (conversation ^ hash(version)) & 0xFFFF_FFFF
