"""A worker or a gateway at --max-requests refuses the least urgent first."""

import asyncio
import contextlib
import json

import pytest

from tests.support.front import PATH, until


class Waiting:
    def __init__(self, heeds_priority):
        self.heeds_priority, self.count, self.may_end = heeds_priority, 0, asyncio.Event()

    async def __call__(self, scope, receive, send):
        request, fields = scope["relayed"], json.loads((await receive())["body"])
        ranked = self.status.priorities.holding(fields["priority"])
        with request.counting_prompt(), ranked if self.heeds_priority else contextlib.nullcontext():
            self.count += 1
            await self.may_end.wait()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})


@pytest.mark.parametrize(
    ("heeds_priority", "priorities", "header", "statuses"),
    [
        (True, [5, 1, 5, 1, 1], None, [429, 200, 429, 200, 429]),
        (True, [4, 3, 2], None, [200, 200, 429]),
        (True, [9], "0", [200]),
        (True, ["high"], None, [429]),
        (False, [-1], None, [429]),
    ],
    ids=["its own limit", "twice at most", "by its header", "unreadable", "priorities are off"],
)
@pytest.mark.parametrize(("at_worker", "at_gateway"), [(2, 100), (100, 2)])
async def test_request_counts_only_those_as_urgent(
    start_front, at_worker, at_gateway, heeds_priority, priorities, header, statuses
):
    front, app, tasks = await start_front(max_requests=at_gateway), Waiting(heeds_priority), []
    await front.add_worker("d", "m", app, at_worker, {"heeds_priority": heeds_priority})
    for number, priority in enumerate([5, 5, *priorities]):
        headers = {"X-Vllm-Priority": header} if header and number > 1 else {}
        post = front.http.post(PATH, json={"priority": priority}, headers=headers)
        tasks.append(asyncio.create_task(post))
        await until(lambda: app.count + sum(task.done() for task in tasks) == len(tasks))
    app.may_end.set()
    assert [reply.status_code for reply in await asyncio.gather(*tasks)] == [200, 200, *statuses]
