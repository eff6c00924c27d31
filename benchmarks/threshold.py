"""The longest gap that one new prompt makes in a running stream, handed off or not."""

import contextlib
from statistics import median

from benchmarks import stacks
from benchmarks.load import beside, cold_prompt, gaps_between, quietly, send
from benchmarks.measure import Result
from harness.models import SMOL

_LENGTHS, _REPEATS = (4, 8, 16, 32, 64, 128), 3


def _gap_ms(fleet, length, first_number, headers=None):
    prompts = [cold_prompt(length, first_number + length * 100 + n) for n in range(_REPEATS)]
    stream = send(fleet, [cold_prompt(8, 0)], 25 + length // 3)
    streams, samples = quietly(beside(stream, send(fleet, prompts, 2, headers=headers), 0.3))
    return median(max(gaps_between(streams, s.sent_at, s.times()[-1])) for s in samples) * 1e3


def run(folder):
    table = [["Prompt tokens", "Handed off, ms", "Prefilled locally, ms"]]
    always = {"X-KVRelay-Handoff": "always"}
    own_flags = ["--min-remote-tokens", max(_LENGTHS) + 1]
    with contextlib.ExitStack() as stack:
        fleet = stacks.one_core_each(stacks.start_kvrelay(stack, folder, SMOL, (), (), own_flags))
        handed_off = _REPEATS * len(_LENGTHS)
        with fleet.counting(pulls=1 + handed_off, short_prompt=handed_off + 2 * len(_LENGTHS)):
            quietly(send(fleet, [cold_prompt(200, 1)], 4))
            table += [[n, _gap_ms(fleet, n, 10, always), _gap_ms(fleet, n, 20)] for n in _LENGTHS]
    return Result(tables={"threshold": table})
