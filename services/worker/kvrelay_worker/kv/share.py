"""Which of a model's layers and heads a read takes of each block. It is the same on both ends."""

from dataclasses import dataclass

# The layer number that all of a drafter's tensors have, so that they follow the model's own.
DRAFTER_LAYER = 1 << 20
ALL_LAYERS = range(DRAFTER_LAYER + 1)


@dataclass(frozen=True)
class Stretch:
    """The part of the model's width that two ranks both cover, from `start` to `stop` of `units`.

    Each tensor has its own count of heads, and with fewer heads than ranks, several ranks hold
    one. So a reader takes each head from the first of its stretches that touches that head.
    """

    start: int
    stop: int
    units: int
    is_readers_first: bool = True

    def heads(self, total_heads: int) -> range:
        """Those that it takes of a tensor, numbered over all ranks."""
        first, inside = divmod(self.start * total_heads, self.units)
        first += inside > 0 and not self.is_readers_first
        return range(first, -(-self.stop * total_heads // self.units))


@dataclass(frozen=True)
class Share:
    layers: range = ALL_LAYERS
    # None: all the heads that the rank holds.
    stretch: Stretch | None = None
    # For each KV cache group, the tokens in the parts that its blocks are cut into, or 0. A read's
    # ids then count those parts through the pool. Empty: no block is cut.
    part_tokens: tuple[int, ...] = ()

    def part_tokens_of(self, group: int) -> int:
        return self.part_tokens[group] if self.part_tokens else 0


WHOLE = Share()
