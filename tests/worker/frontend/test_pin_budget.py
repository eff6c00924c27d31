import asyncio
from contextlib import ExitStack

from kvrelay_worker.frontend.peers.pin_budget import PinBudget


async def test_prompts_wait_in_order_and_one_that_leaves_the_queue_holds_nothing():
    budget, stacks = PinBudget(10), [ExitStack() for _ in range(5)]
    sizes = zip((6, 6, 20, 1, 9), stacks, strict=True)
    tasks = [asyncio.create_task(budget.reserve(size, stack)) for size, stack in sizes]

    async def admitted():
        for _ in range(20):
            await asyncio.sleep(0)
        return [n for n, task in enumerate(tasks) if task.done() and not task.cancelled()]

    assert await admitted() == [0]
    tasks[1].cancel()
    assert await admitted() == [0]
    stacks[0].close()
    assert await admitted() == [0, 2]
    stacks[2].close()
    assert await admitted() == [0, 2, 3, 4]
