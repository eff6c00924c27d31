"""Plans which blocks and heads each claimant rank copies from which owner rank. No I/O."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvrelay.fleet.pairing import lacks_drafter, layout_mismatch
from kvrelay.v1.fleet_pb2 import BlockTable, Layout
from kvrelay_worker.kv.cache import Blocks, Heads, WithoutDrafter

# What vLLM puts in a block table for tokens whose state it does not keep.
_NO_BLOCK = 0
# The block size of a group of which a handoff has one block, whatever its length.
ONE_BLOCK = 0


class PlanError(Exception):
    """The destination's blocks cannot be filled from the source's."""


@dataclass(frozen=True)
class Plan:
    """In each group, copy block `source[group][i]` to block `destination[group][i]`."""

    source: Blocks
    destination: Blocks
    source_rank: int = 0
    source_heads: range | None = None
    destination_heads: Heads = None
    # Set if the block sizes differ. Each id then names a part of a block, with this many tokens.
    part_tokens: int = 0

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.source))

    @property
    def all_heads(self) -> Heads:
        """The heads that all of one rank's plans fill together."""
        return WithoutDrafter(None) if isinstance(self.destination_heads, WithoutDrafter) else None


def num_ranks(layout: Layout) -> int:
    return layout.tensor_parallel_size * max(1, layout.pipeline_parallel_size)


def plan_pull(
    source_layout: Layout,
    source_tables: Blocks,
    destination_layout: Layout,
    destination_tables: Blocks,
    tokens: range,
) -> list[list[Plan]]:
    """For each destination rank, the copies that give it the KV of the positions in `tokens`."""
    block_sizes = destination_layout.group_block_sizes
    if layout_mismatch(source_layout, destination_layout) or not (
        len(source_tables) == len(destination_tables) == len(block_sizes)
    ):
        raise PlanError("the layouts differ")
    part_tokens = 0
    if destination_layout.splits_by_token and block_sizes != source_layout.group_block_sizes:
        theirs = source_layout.group_block_sizes[0]
        ours = block_sizes[0]
        part_tokens = math.gcd(theirs, ours)
        source_tables = _in_parts(source_tables, theirs // part_tokens)
        destination_tables = _in_parts(destination_tables, ours // part_tokens)
    groups = zip(source_tables, destination_tables, block_sizes, strict=True)
    pairs = [_block_pairs(a, b, part_tokens or size, tokens) for a, b, size in groups]
    blocks = _with_pairs(Plan((), ()), pairs)
    source = blocks.source
    destination = blocks.destination
    skips_drafter = lacks_drafter(source_layout, destination_layout)
    plans_by_rank = []
    for rank in range(num_ranks(destination_layout)):
        plans = []
        for source_rank, source_heads, heads in _shares(source_layout, destination_layout, rank):
            filled = WithoutDrafter(heads) if skips_drafter else heads
            plans.append(Plan(source, destination, source_rank, source_heads, filled, part_tokens))
        plans_by_rank.append(plans)
    return plans_by_rank


def positions(layout: Layout, num_tokens: int) -> Blocks:
    """Placeholder block tables, for planning while prefill runs. Each id is a position, from 1."""
    lengths = (-(-num_tokens // size) if size else 1 for size in layout.group_block_sizes)
    return tuple(tuple(range(1, length + 1)) for length in lengths)


def with_source(plan: Plan, layout: Layout, tables: Blocks) -> Plan:
    """Resolves a plan made from `positions` to real blocks, as far as the tables go so far."""
    parts = layout.group_block_sizes[0] // plan.part_tokens if plan.part_tokens else 1
    groups = []
    for pairs, table in zip(_pairs(plan), tables, strict=True):
        blocks = dict(enumerate(table, start=1))
        found = ((blocks.get(n // parts, _NO_BLOCK), n % parts, to) for n, to in pairs)
        groups.append({(b * parts + part, to) for b, part, to in found if b != _NO_BLOCK})
    return _with_pairs(plan, groups)


def without(plan: Plan, done: Plan) -> Plan:
    """The plan's copies that are not in `done`."""
    return _with_pairs(plan, [a - b for a, b in zip(_pairs(plan), _pairs(done), strict=True)])


def split(plan: Plan, count: int) -> list[Plan]:
    """Splits a plan into `count` plans of about equal size."""

    def run(tables: Blocks, n: int) -> Blocks:
        return tuple(t[len(t) * n // count : len(t) * (n + 1) // count] for t in tables)

    return [
        replace(plan, source=run(plan.source, n), destination=run(plan.destination, n))
        for n in range(count)
    ]


def _pairs(plan: Plan) -> list[set[tuple[int, int]]]:
    groups = zip(plan.source, plan.destination, strict=True)
    return [set(zip(theirs, ours, strict=True)) for theirs, ours in groups]


def _with_pairs(plan: Plan, groups: Iterable[Iterable[tuple[int, int]]]) -> Plan:
    # vLLM often hands out neighbours in falling order; sorted, they merge into one span.
    pairs = list(map(sorted, groups))
    source = tuple(tuple(block for block, _ in group) for group in pairs)
    destination = tuple(tuple(block for _, block in group) for group in pairs)
    return replace(plan, source=source, destination=destination)


def state_block(table: tuple[int, ...], block_size: int, tokens: range) -> tuple[int, ...]:
    """Of a recurrent state's block table, the block with the state after the last of `tokens`.

    Empty if the table also has a checkpoint within `tokens`, which vLLM would cache unfilled.
    """
    first = tokens.start // block_size
    last = (tokens.stop - 1) // block_size
    return () if any(table[first:last]) else table[last : last + 1]


def tokens_left_out(layout: Layout) -> int:
    """How many of a handoff's last tokens have no KV in it."""
    return layout.stops_short + layout.more_left_out


def _in_parts(tables: Blocks, parts: int) -> Blocks:
    """Replaces each block id with the ids of that block's parts."""
    return tuple(
        tuple(b * parts + part for b in table for part in range(parts)) for table in tables
    )


def _block_pairs(
    theirs: tuple[int, ...], ours: tuple[int, ...], block_size: int, tokens: range
) -> list[tuple[int, int]]:
    """The (source, destination) blocks of one cache group that hold `tokens`."""
    if block_size == ONE_BLOCK:
        block_size = 1
        tokens = range(1)
    if tokens.start % block_size:
        # The block would be a shared one from the prefix cache, which must not be written.
        raise PlanError("the cached prefix ends inside a block")
    first = tokens.start // block_size
    end = -(-tokens.stop // block_size)
    if min(len(theirs), len(ours)) < end:
        raise PlanError(f"a block table is too short for {tokens.stop} tokens")
    pairs = [p for p in zip(theirs[first:end], ours[first:end], strict=True) if p[1] != _NO_BLOCK]
    if any(block == _NO_BLOCK for block, _ in pairs):
        raise PlanError("the source has dropped a block that the destination needs")
    return pairs


def _shares(
    source: Layout, destination: Layout, rank: int
) -> list[tuple[int, range | None, range | None]]:
    """The source ranks that hold this rank's heads, with the heads' places on each side."""
    theirs = source.tensor_parallel_size
    ours = destination.tensor_parallel_size
    if theirs == ours:
        return [(rank, None, None)]
    stage, rank = divmod(rank, ours)
    total = source.num_kv_heads  # The destination may count those of a drafter.
    wanted = _heads_of(rank, ours, total)
    # Where several ranks hold one head, the readers spread out over them.
    copies = max(1, theirs // total)
    shares = []
    for source_rank in range(rank % copies, theirs, copies):
        held = _heads_of(source_rank, theirs, total)
        if both := range(max(held.start, wanted.start), min(held.stop, wanted.stop)):
            shares.append(
                (stage * theirs + source_rank, _within(both, held), _within(both, wanted))
            )
    return shares


def _heads_of(rank: int, tensor_parallel_size: int, total: int) -> range:
    first = rank * total // tensor_parallel_size
    return range(first, first + max(1, total // tensor_parallel_size))


def _within(part: range, whole: range) -> range | None:
    return None if part == whole else range(part.start - whole.start, part.stop - whole.start)


def to_tables(blocks: Blocks) -> list[BlockTable]:
    return [BlockTable(block_ids=group) for group in blocks]


def from_tables(tables: Iterable[BlockTable]) -> Blocks:
    return tuple(tuple(table.block_ids) for table in tables)
