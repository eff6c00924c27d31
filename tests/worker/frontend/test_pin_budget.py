import asyncio
import time
from contextlib import ExitStack

from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.v1.fleet_pb2 import Pace
from kvrelay_worker.frontend.peers.pin_budget import PinBudget


def waiting(budget, num_blocks, stack, may_decline=False, **fields):
    prompt = QueuedPrompt(**{"arrived_s": time.time(), "num_tokens": num_blocks} | fields)
    return asyncio.create_task(budget.reserve(prompt, num_blocks, stack, may_decline))


async def admitted(tasks):
    for _ in range(20):
        await asyncio.sleep(0)
    return [n for n, task in enumerate(tasks) if task.done() and not task.cancelled()]


async def test_prompts_wait_in_order_and_one_that_leaves_the_queue_holds_nothing():
    budget, stacks = PinBudget(10), [ExitStack() for _ in range(5)]
    sizes = zip((6, 6, 20, 1, 9), stacks, strict=True)
    tasks = [waiting(budget, size, stack) for size, stack in sizes]
    assert await admitted(tasks) == [0]
    tasks[1].cancel()
    assert await admitted(tasks) == [0]
    stacks[0].close()
    assert await admitted(tasks) == [0, 2]
    stacks[2].close()
    assert await admitted(tasks) == [0, 2, 3, 4]


async def test_prompt_whose_caller_leaves_just_as_it_is_admitted_holds_nothing():
    budget, stacks = PinBudget(10), [ExitStack() for _ in range(3)]
    tasks = [waiting(budget, 10, stack) for stack in stacks]
    assert await admitted(tasks) == [0]
    stacks[1].callback(tasks[1].cancel)
    stacks[0].close()
    stacks[1].close()
    assert await admitted(tasks) == [0, 2]


async def test_urgent_prompt_goes_first_and_then_the_one_that_reached_the_fleet_first():
    budget, stacks = PinBudget(10), [ExitStack() for _ in range(4)]
    kinds = {}, {}, {"arrived_s": 0}, {"priority": -1}
    tasks = [waiting(budget, 10, stack, **kind) for stack, kind in zip(stacks, kinds, strict=True)]
    for ending, expected in (None, [0]), (0, [0, 3]), (3, [0, 2, 3]), (2, [0, 1, 2, 3]):
        if ending is not None:
            stacks[ending].close()
        assert await admitted(tasks) == expected


async def test_prompt_is_declined_only_if_it_may_be_and_only_pulls_are_in_its_way():
    budget, pinned = PinBudget(10, lambda: Pace(ttft_goal_s=0.1)), ExitStack()
    assert await waiting(budget, 10, pinned)
    with budget.computing():
        tasks = [waiting(budget, 5, ExitStack(), may_decline) for may_decline in (True, False)]
        await asyncio.sleep(0.4)
        assert await admitted(tasks) == []
    assert await asyncio.wait_for(tasks[0], 10) is False
    assert await admitted(tasks) == [0]
    pinned.close()
    assert await tasks[1]
