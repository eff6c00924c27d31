"""Keeps each conversation on one version of its model, while several versions serve. No I/O."""

from kvrelay_gateway.routing.prefix import Prefix

# About 10 MB, and at most twice as many are kept.
_MIN_REMEMBERED = 1 << 17


class Conversations:
    """The model version that last answered each conversation, whichever gateway it came through."""

    def __init__(self) -> None:
        # Two plain tables take far less memory than one that is kept in order.
        self._recent: dict[int, str] = {}
        self._older: dict[int, str] = {}

    def note(self, conversation: int, version: str) -> None:
        if conversation:
            self._recent[conversation] = version
        if len(self._recent) >= _MIN_REMEMBERED:
            self._older = self._recent
            self._recent = {}

    def version_of(self, prefix: Prefix) -> str | None:
        """The version that answered this conversation, or else a prompt that this one extends."""
        keys = prefix.conversation, *reversed(prefix.hashes)
        versions = (self._recent.get(key) or self._older.get(key) for key in keys)
        return next(filter(None, versions), None)
