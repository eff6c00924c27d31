"""Keeps each conversation on one version of its model, while several versions serve. No I/O."""

from collections import OrderedDict

from kvrelay_gateway.routing.prefix import Prefix

# About 25 MB.
_MAX_REMEMBERED = 1 << 18


class Conversations:
    """The model version that last answered each conversation, whichever gateway it came through."""

    def __init__(self) -> None:
        self._versions: OrderedDict[int, str] = OrderedDict()

    def note(self, conversation: int, version: str) -> None:
        if conversation:
            self._versions[conversation] = version
            self._versions.move_to_end(conversation)
            if len(self._versions) > _MAX_REMEMBERED:
                self._versions.popitem(last=False)

    def version_of(self, prefix: Prefix) -> str | None:
        """The version that answered this conversation, or else a prompt that this one extends."""
        keys = prefix.conversation, *reversed(prefix.hashes)
        return next(filter(None, map(self._versions.get, keys)), None)
