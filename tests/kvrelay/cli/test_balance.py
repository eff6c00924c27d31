"""`kvrelay balance`, on a real gateway and registry whose workers report a speed and a load."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from kvrelay.cli.main import cli
from kvrelay.replay.trace import Arrival, write_trace
from tests.support.paced import join_paced, recent, steady


async def balance(front, *arguments):
    if "--registry" not in arguments:
        arguments += "--gateway", front.gateway.http_address
    return await asyncio.to_thread(CliRunner().invoke, cli, ["balance", *map(str, arguments)])


async def answer_of(front, *arguments):
    result = await balance(front, "--json", *arguments)
    assert result.exit_code == 0, result.output
    (answer,) = json.loads(result.stdout)
    return answer


async def test_it_says_what_the_live_load_needs(front):
    await join_paced(front, ["d1", "d2"], recent(steady(19)))
    text = (await balance(front)).stdout
    assert "m has 0 prefill and 2 decode workers." in text
    assert "570 requests in 29.9 s" in text
    assert "Goals: 1,000 ms to the first token, and 50 ms between tokens." in text
    assert "The load wants 0 prefill and 3 decode workers." in text


async def test_flags_ask_about_other_goals_and_another_load(front):
    await join_paced(front, ["d1", "d2"], recent(steady(19)))
    assert (await answer_of(front, "--speed-up", 0.2))["wanted"] == {"prefill": 0, "decode": 1}
    for flag in "--itl-slo-ms", "--max-gap-ms":
        tight = await answer_of(front, flag, 16)
        assert (tight["itl_slo_ms"], tight["handoffs_pay"]) == (16, True)


async def test_queued_prompts_count_and_the_registry_alone_is_enough(front):
    await join_paced(front, ["d", "p"], recent([Arrival(0, 1000, 20)] * 136, running=True))
    answer = await answer_of(front, "--registry", front.registry_address, "--window-seconds", 2)
    assert answer["load"]["requests"] == 136
    assert sum(answer["wanted"].values()) >= 13


async def test_trace_takes_the_live_loads_place_less_what_is_too_long(front, tmp_path):
    await join_paced(front, ["d"])
    (tmp_path / "load").write_bytes(write_trace([*steady(19), Arrival(30, 40_000, 1)]))
    answer = await answer_of(front, "--trace", tmp_path / "load")
    assert (answer["wanted"], answer["too_long"]) == ({"prefill": 0, "decode": 3}, 1)


@pytest.mark.parametrize(
    ("steps", "load", "why"), [(100, None, "no load"), (3, steady(1), "not yet timed enough")]
)
async def test_it_says_why_it_has_no_advice(front, steps, load, why):
    await join_paced(front, ["d"], load and recent(load), steps=steps)
    assert why in (await balance(front, "--window-seconds", 2)).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no ready worker tells its speed"),
        (["--trace", "missing.csv"], "cannot read the trace missing.csv"),
        (["--trace", "a", "--window-seconds", 5], "--window-seconds is for the live load"),
        (["--apply", "--json"], "--json cannot go with --apply"),
        (["--ttft-slo-ms", "nan"], "nan is not a number"),
    ],
)
async def test_what_it_cannot_answer_is_refused_by_name(front, arguments, cause):
    await front.add_worker("attached")
    result = await balance(front, *arguments)
    assert result.exit_code and cause in f"{result.output}{result.exception}"
