"""Which blocks to copy where. Pure: a transport carries the plan out."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.v1.fleet_pb2 import BlockTable, Layout
from kvrelay_worker.cache import Blocks


class PlanError(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    """In each group, copy block `source[group][i]` to block `destination[group][i]`."""

    source: Blocks
    destination: Blocks

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.source))


def plan_pull(
    source_layout: Layout,
    source_tables: Blocks,
    destination_layout: Layout,
    destination_tables: Blocks,
    tokens: range,
) -> Plan:
    """The copies that give the destination the KV of the token positions in `tokens`."""
    block_size = destination_layout.block_size
    if source_layout != destination_layout or len(source_tables) != len(destination_tables):
        raise PlanError("the layouts differ")
    if tokens.start % block_size:
        # The block would be a shared one from the prefix cache, which must not be written.
        raise PlanError("the cached prefix ends inside a block")
    first, end = tokens.start // block_size, -(-tokens.stop // block_size)
    source, destination = [], []
    for theirs, ours in zip(source_tables, destination_tables, strict=True):
        if min(len(theirs), len(ours)) < end:
            raise PlanError(f"a block table is too short for {tokens.stop} tokens")
        # vLLM often hands out neighbours in falling order; sorted, they merge into one span.
        pairs = sorted(zip(theirs[first:end], ours[first:end], strict=True))
        source.append(tuple(block for block, _ in pairs))
        destination.append(tuple(block for _, block in pairs))
    return Plan(tuple(source), tuple(destination))


def to_tables(blocks: Blocks) -> list[BlockTable]:
    return [BlockTable(block_ids=group) for group in blocks]


def from_tables(tables: Iterable[BlockTable]) -> Blocks:
    return tuple(tuple(table.block_ids) for table in tables)
