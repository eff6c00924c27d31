"""What `kvrelay balance` says of one model: as a document, and as text. No I/O."""

from statistics import fmean
from typing import Any

from kvrelay.replay.outcome import MIN_SHARE_MET
from kvrelay.replay.sizing import Sizing, Split

_FLEETS = {
    "now": "now",
    "better_roles": "with other roles",
    "in_place": "the fewest with no handoffs",
    "with_handoffs": "the fewest with handoffs",
}


def advice(sizing: Sizing) -> dict[str, Any]:
    """Runs every replay that the answer needs."""

    def forecast(split: Split | None) -> dict[str, float] | None:
        if not split:
            return None
        outcome = sizing.outcome(split)
        return split._asdict() | {
            "share_met": round(outcome.share_met, 4),
            "p99_ttft_s": round(outcome.p99_ttft_s, 3),
            "worst_ttft_s": round(outcome.worst_ttft_s, 3),
        }

    arrivals = sizing.arrivals
    better = sizing.better_roles()
    return {
        "load": {
            "requests": len(arrivals),
            "seconds": round(arrivals[-1].at_s - arrivals[0].at_s, 1),
            "mean_prompt_tokens": round(fmean(one.prompt_tokens for one in arrivals)),
            "mean_answer_tokens": round(fmean(one.answer_tokens for one in arrivals)),
        },
        "ttft_slo_ms": round(1000 * sizing.goals.ttft_s, 1),
        "itl_slo_ms": round(1000 * sizing.goals.itl_s, 1),
        "share_within_reach": round(sizing.alone.share_met, 4),
        "are_goals_in_reach": sizing.are_goals_in_reach,
        "knows_pulls": sizing.speeds.knows_pulls,
        "now": forecast(sizing.present),
        "better_roles": forecast(better if better != sizing.present else None),
        "in_place": forecast(sizing.in_place),
        "with_handoffs": forecast(sizing.with_handoffs),
        "handoffs_pay": sizing.do_handoffs_pay(),
        "wanted": sizing.wanted()._asdict(),
    }


def explain(answer: dict[str, Any]) -> str:
    """`answer` has the model's name, its workers, and either `advice` or why there is none."""
    has = f"{answer['model']} has {_count(answer['workers'])}"
    if why := answer.get("no_advice"):
        return f"{has}, and {why}."
    load = answer["load"]
    lines = [
        f"{has}.",
        f"Load:  {load['requests']:,} requests in {load['seconds']:,g} s. On average, prompts have"
        f" {load['mean_prompt_tokens']:,} tokens and answers {load['mean_answer_tokens']:,}.",
        f"Goals: {answer['ttft_slo_ms']:,.0f} ms to the first token,"
        f" and {answer['itl_slo_ms']:,g} ms between tokens.",
        "",
        "Prefill  Decode  Meet both  Worst first token",
    ]
    for name, label in _FLEETS.items():
        if fleet := answer[name]:
            lines.append(
                f"{fleet['prefill']:7}  {fleet['decode']:6}  {fleet['share_met']:9.0%}"
                f"  {fleet['worst_ttft_s']:15,.1f} s  {label}"
            )
    lines += ["", *_verdict(answer)]
    return "\n  ".join(lines).replace("\n  \n", "\n\n")


def _verdict(answer: dict[str, Any]) -> list[str]:
    lines = []
    if too_long := answer.get("too_long"):
        lines.append(f"{too_long:,} requests were left out, since they are over --max-model-len.")
    if not answer["are_goals_in_reach"]:
        lines.append(
            f"Even on an idle fleet, only {answer['share_within_reach']:.0%} of the requests would"
            " meet the goals. Loosen those, or use faster engines."
        )
        lines.append(f"The counts are for {MIN_SHARE_MET:.0%} of those requests, and to keep up.")
    lines.append(f"The load wants {_count(answer['wanted'])}.")
    if not answer["in_place"]:
        lines.append("It cannot do without handoffs.")
    else:
        lines.append("Handoffs pay." if answer["handoffs_pay"] else "Handoffs save no worker.")
    if answer["with_handoffs"] and not answer["knows_pulls"]:
        lines.append("Too few pulls have been timed, so they were taken to be instant.")
    return lines


def _count(split: dict[str, int]) -> str:
    return f"{split['prefill']} prefill and {split['decode']} decode workers"
