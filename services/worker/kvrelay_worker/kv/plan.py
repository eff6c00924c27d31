"""Plans which blocks, layers and heads each claimant rank copies from which owner rank. No I/O."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kvrelay.fleet.pairing import context_of, lacks_drafter, layout_mismatch, part_tokens
from kvrelay.v1.fleet_pb2 import BlockTable, Layout
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.share import ALL_LAYERS, DRAFTER_LAYER, WHOLE, Share, Stretch

# What vLLM puts in a block table for tokens whose state it does not keep.
_NO_BLOCK = 0
# The block size of a group of which a handoff has one block, whatever its length.
ONE_BLOCK = 0
# For each group, its (source, destination) blocks or parts.
_Pairs = list[list[tuple[int, int]]]


class PlanError(Exception):
    """The destination's blocks cannot be filled from the source's."""


@dataclass(frozen=True)
class Plan:
    """In each group, copy block `source[group][i]` to block `destination[group][i]`."""

    source: Blocks
    destination: Blocks
    source_rank: int = 0
    share: Share = WHOLE

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.source))


def num_ranks(layout: Layout) -> int:
    return layout.tensor_parallel_size * max(1, layout.pipeline_parallel_size)


def plan_pull(
    source: Layout,
    source_tables: Blocks,
    destination: Layout,
    destination_tables: Blocks,
    tokens: range,
) -> list[list[Plan]]:
    """For each destination rank, the copies that give it the KV of the positions in `tokens`."""
    num_groups = len(destination.group_block_sizes)
    if layout_mismatch(source, destination) or not (
        len(source_tables) == len(destination_tables) == num_groups
    ):
        raise PlanError("the layouts differ")
    cuts = part_tokens(source, destination) or ()
    copies = _copies(source, source_tables, destination, destination_tables, tokens, cuts)
    plans_by_rank = []
    for rank in range(num_ranks(destination)):
        stage, tensor_rank = divmod(rank, destination.tensor_parallel_size)
        plans = []
        for source_stage, layers in _source_stages(source, destination, stage):
            for source_rank, stretch in _source_ranks(source, destination, tensor_rank):
                ends = source_rank % context_of(source)[0], tensor_rank % context_of(destination)[0]
                source_rank += source_stage * source.tensor_parallel_size
                share = Share(layers, stretch, cuts if any(cuts) else ())
                plans.append(replace(copies[ends], source_rank=source_rank, share=share))
        plans_by_rank.append(plans)
    return plans_by_rank


def positions(layout: Layout, num_tokens: int) -> Blocks:
    """Placeholder block tables, for planning while prefill runs. Each id is a position, from 1."""
    lengths = (-(-num_tokens // size) if size else 1 for size in layout.group_block_sizes)
    return tuple(tuple(range(1, length + 1)) for length in lengths)


def with_source(plan: Plan, layout: Layout, tables: Blocks) -> Plan:
    """Resolves a plan made from `positions` to real blocks, as far as the tables go so far."""
    groups = []
    for group, (pairs, table) in enumerate(zip(_pairs(plan), tables, strict=True)):
        parts = _parts_per_block(layout, group, plan.share.part_tokens_of(group))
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


def _copies(
    source: Layout,
    source_tables: Blocks,
    destination: Layout,
    destination_tables: Blocks,
    tokens: range,
    cuts: tuple[int, ...],
) -> dict[tuple[int, int], Plan]:
    """The blocks to copy, by the two ends' context-parallel ranks. With none, both are 0."""
    ends = itertools.product(range(context_of(source)[0]), range(context_of(destination)[0]))
    copies: dict[tuple[int, int], _Pairs] = {pair: [[] for _ in cuts] for pair in ends}
    for group, part_size in enumerate(cuts):
        theirs = source_tables[group]
        ours = destination_tables[group]
        block_size = destination.group_block_sizes[group]
        if tokens.start % (block_size or 1):
            # The block would be a shared one from the prefix cache, which must not be written.
            raise PlanError("the cached prefix ends inside a block")
        if not part_size:
            pairs = _block_pairs(theirs, ours, block_size, tokens)
            for rank in range(context_of(destination)[0]):
                copies[rank, rank][group] = pairs
            continue
        starts = range(tokens.start, tokens.stop, part_size)
        for (their_rank, their_part), (rank, part) in zip(
            _parts(source, group, theirs, starts),
            _parts(destination, group, ours, starts),
            strict=True,
        ):
            copies[their_rank, rank][group].append((their_part, part))
    return {ends: _with_pairs(Plan((), ()), groups) for ends, groups in copies.items()}


def _block_pairs(
    theirs: tuple[int, ...], ours: tuple[int, ...], block_size: int, tokens: range
) -> list[tuple[int, int]]:
    """The (source, destination) blocks of one cache group that hold `tokens`."""
    if block_size == ONE_BLOCK:
        block_size = 1
        tokens = range(1)
    first = tokens.start // block_size
    end = -(-tokens.stop // block_size)
    if min(len(theirs), len(ours)) < end:
        raise PlanError(f"a block table is too short for {tokens.stop} tokens")
    pairs = [p for p in zip(theirs[first:end], ours[first:end], strict=True) if p[1] != _NO_BLOCK]
    if any(block == _NO_BLOCK for block, _ in pairs):
        raise PlanError("the source has dropped a block that the destination needs")
    return pairs


def _parts(
    layout: Layout, group: int, table: tuple[int, ...], starts: range
) -> Iterator[tuple[int, int]]:
    """The context-parallel rank and the id of the part that begins at each of these tokens.

    Context parallelism deals a block's tokens out to the ranks, a run to each in turn.
    """
    block_size = layout.group_block_sizes[group]
    num_parts = _parts_per_block(layout, group, starts.step)
    num_ranks, run_tokens = context_of(layout)
    for token in starts:
        position, in_block = divmod(token, block_size)
        if position >= len(table) or table[position] == _NO_BLOCK:
            raise PlanError(f"a block table has no block for token {token}")
        run, in_run = divmod(in_block, run_tokens)
        turn, rank = divmod(run, num_ranks)
        yield rank, table[position] * num_parts + (turn * run_tokens + in_run) // starts.step


def _parts_per_block(layout: Layout, group: int, part_size: int) -> int:
    """On each rank."""
    return layout.group_block_sizes[group] // context_of(layout)[0] // part_size if part_size else 1


def _source_stages(source: Layout, destination: Layout, stage: int) -> Iterator[tuple[int, range]]:
    """The source's pipeline stages that hold this stage's layers, with those layers."""
    end = DRAFTER_LAYER if lacks_drafter(source, destination) else ALL_LAYERS.stop
    if source.stage_starts == destination.stage_starts:
        yield stage, range(end)
        return
    first, stop = (*destination.stage_starts, end)[stage : stage + 2]
    for number, held in enumerate(itertools.pairwise((*source.stage_starts, end))):
        if layers := range(max(first, held[0]), min(stop, held[1])):
            yield number, layers


def _source_ranks(
    source: Layout, destination: Layout, rank: int
) -> Iterator[tuple[int, Stretch | None]]:
    """The tensor-parallel ranks of a source stage that hold what this one needs."""
    theirs = source.tensor_parallel_size
    ours = destination.tensor_parallel_size
    context_ranks, _ = context_of(source)
    is_same_context = context_of(source) == context_of(destination)
    if theirs == ours and is_same_context:
        yield rank, None
    elif context_ranks > 1 or not is_same_context:
        # Every rank has all the heads, of some tokens. Readers spread over the sets of such ranks.
        first = rank * theirs // ours // context_ranks * context_ranks
        holders = [rank % context_ranks] if is_same_context else range(context_ranks)
        yield from ((first + holder, None) for holder in holders)
    else:
        units = math.lcm(theirs, ours)
        first = rank * units // ours
        stop = first + units // ours
        for holder in range(theirs):
            start = max(first, holder * units // theirs)
            end = min(stop, (holder + 1) * units // theirs)
            if start < end:
                yield holder, Stretch(start, end, units, is_readers_first=start == first)


def to_tables(blocks: Blocks) -> list[BlockTable]:
    return [BlockTable(block_ids=group) for group in blocks]


def from_tables(tables: Iterable[BlockTable]) -> Blocks:
    return tuple(tuple(table.block_ids) for table in tables)
