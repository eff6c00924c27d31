"""Lost capacity, refusals and missed goals are problems of a model, wherever health is shown."""

import contextlib

import pytest

from kvrelay.serving_api import routes
from kvrelay.v1.fleet_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_STARTING
from kvrelay.v1.registry_pb2 import LeaveRequest, WatchWorkersResponse
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_gateway.monitoring.history import new_request_id
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.monitoring.pools import pools_by_model
from kvrelay_gateway.routing.fleet import Fleet
from tests.gateway.monitoring.test_monitoring import scrape
from tests.gateway.routing.test_routing import member
from tests.support.front import PATH, until


def monitor_of(*members):
    monitor = Monitor(Fleet())
    hear(monitor, *members)
    return monitor


def hear(monitor, *members, removed=()):
    monitor.hear(WatchWorkersResponse(members=members, removed_ids=removed))


def model(monitor):
    return next(m for m in monitor.fleet_document()["models"] if m["name"] == "m")


def answer(monitor, count, status=200, first_token_s=0.1, misses_itl_goal=False):
    for _ in range(count):
        with monitor.request("http", routes.relayed(PATH), [], new_request_id()) as entry:
            entry.model, entry.status, entry.is_whole = "m", status, True
            usage = PromptUsage(generated_tokens=[1], finish_reasons=["stop"], ttft_goal_s=1)
            usage.first_token_s, usage.misses_itl_goal = first_token_s, misses_itl_goal
            if status == 200:
                entry.note_usage(monitor.traffic_by_model()["m"], usage)


def test_each_loss_counts_until_a_worker_of_its_model_and_role_makes_up_for_it():
    monitor = monitor_of(*(member(f"d{n}") for n in range(100)), member("p0"))
    hear(monitor, removed=[*(f"d{n}" for n in range(2, 100)), "p0"])
    assert model(monitor)["problems"] == [
        "It has lost 98 decode workers and 1 prefill worker, not replaced yet:"
        " d2, d3, d4, d5 and 95 more."
    ]
    for news, removed, num_lost in (
        ([member("d0", running=1)], [], 99),
        ([member("d-other", "other"), member("d-slow", state=WORKER_STATE_STARTING)], [], 99),
        ([member("d2")], [], 98),
        ([member("p1"), member("p2")], [], 97),
        ([member("d-new")], [], 96),
        ([member("d-newer")], ["d-new"], 96),
        ([member("d-newer", state=WORKER_STATE_DRAINING)], [], 96),
        ([], ["d-newer"], 96),
        ([member(f"d-more{n}") for n in range(96)], [], 0),
    ):
        hear(monitor, *news, removed=removed)
        assert model(monitor)["lost_workers"] == num_lost
    assert model(monitor)["health"] == "healthy"


def test_offline_engine_that_ends_is_no_loss():
    offline = member("d-offline")
    offline.worker.endpoint = ""
    monitor = monitor_of(member("d"), offline)
    hear(monitor, removed=["d-offline"])
    assert model(monitor)["health"] == "healthy"


@pytest.mark.parametrize(
    ("num_good", "num_bad", "how", "said"),
    [
        (0, 4, {"status": 429}, None),
        (0, 5, {"status": 429}, "Of 5 requests in the last minute: 5 refused"),
        (495, 5, {"status": 502}, "Of 500 requests in the last minute: 5 failed"),
        (496, 5, {"status": 502}, None),
        (0, 50, {"status": 400}, None),
        (0, 19, {"first_token_s": 2}, None),
        (18, 2, {"first_token_s": 2}, None),
        (17, 3, {"first_token_s": 2}, "17 of 20 requests in the last minute met both latency"),
        (17, 3, {"misses_itl_goal": True}, "0 missed the first token's, and 3 the gaps'"),
    ],
)
def test_enough_bad_requests_degrade_a_model_for_a_minute(num_good, num_bad, how, said):
    monitor = monitor_of(member("d"))
    answer(monitor, num_good)
    answer(monitor, num_bad, **how)
    for _ in range(30):
        assert [said in text for text in model(monitor)["problems"]] == [True] * bool(said)
        monitor.trends.sample(monitor.traffic_by_model(), pools_by_model([]))
    assert model(monitor)["health"] == "healthy"
    assert model(monitor)["last_minute"]["first_token_p50_ms"] is None


def test_one_slow_first_token_shows_as_it_was():
    monitor = monitor_of(member("d"))
    answer(monitor, 50, first_token_s=0.3)
    answer(monitor, 1, first_token_s=6.1)
    minute = model(monitor)["last_minute"]
    assert [minute[f"first_token_{q}_ms"] for q in ("p50", "p99", "max")] == [300, 6100, 6100]


def test_workers_that_lag_behind_an_adapter_are_one_problem():
    monitor = monitor_of(member("d1"), member("d2"), member("d3"))
    for name in "d1", "d2":
        monitor.fleet.workers[name].adapter_error = "no such folder"
    assert model(monitor)["problems"] == [
        "A change of adapters has not reached d1, d2: no such folder."
    ]


@pytest.mark.parametrize(("models", "label"), [("m", "m"), ("mn", "")])
async def test_full_gateway_degrades_models_that_it_never_read(start_front, models, label):
    front = await start_front(max_requests=1)
    for name in models:
        await front.add_worker(f"d-{name}", name)
    async with contextlib.AsyncExitStack() as stack:
        held = front.http.stream("POST", PATH, json={"model": "m", "prompt": "hang"})
        await stack.enter_async_context(held)
        for _ in range(5):
            await front.http.post(PATH, json={"model": "m"})
    metrics = await scrape(front)
    assert metrics.by("kvrelay_gateway_responses_total", "model", status="429") == {label: 5}
    assert metrics.by("kvrelay_model_healthy", "model") == dict.fromkeys(models, 0)


async def test_lost_workers_are_a_metric(front):
    app = await front.add_worker("d1")
    await front.join("d2", app.endpoint)
    await front.registry.Leave(LeaveRequest(worker_id="d2", incarnation="1"))
    await until(lambda: len(front.gateway.fleet.workers) == 1)
    metrics = await scrape(front)
    assert [metrics.sum(f"kvrelay_model_{n}") for n in ("lost_workers", "healthy")] == [1, 0]
