"""The README's figures. They are read from the published tables, so the two cannot differ."""

import re
from string import Formatter

# A field is a cell: the table's name, a pattern for its row's start, and the column's heading.
_PARTS = {
    "gain": """\
On Azure's bursty `code` trace it carries **{capacity-targets|azure_2023_code, balanced|Ratio} \
times the load of tuned plain replicas** within the same goals, and on the steadier `conv` trace \
{capacity-targets|azure_2023_conv, balanced|Ratio} times. If you give it no goals, the two are \
{capacity-targets|azure_2023_code, no goals given \\W|Ratio} and \
{capacity-targets|azure_2023_conv, no goals given \\W|Ratio}.""",
    "shortest-first": """\
Under overload, vLLM's priority policy ("shortest first") keeps its share by leaving long prompts \
waiting. With a bound on that wait, it carries \
{capacity-peers|azure_2023_code, balanced|Plain, shortest first} /s and \
{capacity-peers|azure_2023_conv, balanced|Plain, shortest first} /s, and kvrelay \
{capacity-targets|azure_2023_code, balanced|kvrelay} and \
{capacity-targets|azure_2023_conv, balanced|kvrelay}.""",
    "figures": """\
| What | kvrelay | Against | On |
|---|---|---|---|
| Load within both goals, Azure's `code` | {capacity-targets|azure_2023_code, balanced|kvrelay} \
| {capacity-targets|azure_2023_code, balanced|Theirs} for plain replicas | Eight simulated engines |
| The same on a stretch of it | {whole_stack-targets|From request 3,000.*plain|kvrelay} \
| {whole_stack-targets|From request 3,000.*plain|Theirs} | Four real engines, with padded steps |
| The same with no padding | {real_model-targets|Goals.*plain|kvrelay} \
| {real_model-targets|Goals.*plain|Theirs} | SmolLM2-135M |
| One chat stream of 32 tokens | {routes-targets|One stream of 32|kvrelay} \
| {routes-targets|One stream of 32|Theirs} for one plain server | A toy Llama |
| Fourth token, after a handoff of 256 MiB | {targets|Fourth token.*Nixl|kvrelay} \
| {targets|Fourth token.*Nixl|Theirs} for NixlConnector; {targets|Fourth token.*one engine|Theirs} \
with no handoff | A toy Llama |
| Gap when a worker with 32 streams drains | {moves|Longest gap, moved|Seconds} s \
| {moves|Longest gap, computed|Seconds} s to compute their KV again | SmolLM2-135M |
| Prompt tokens computed, Mooncake's `synthetic` | {borrowing|mooncake_synthetic|kvrelay}% \
| {borrowing|mooncake_synthetic|vllm-router}% for vllm-router | Simulated engines |""",
}


def _cell(page, field):
    """Its figure, without any that follows in brackets."""
    name, row, column = field.split("|")
    heading, _, *lines = re.search(f"<!-- {name} -->\n(.*?)<!-- end", page, re.S)[1].splitlines()
    (line,) = (line for line in lines if re.match(rf"\| {row}", line))
    cells = dict(zip(heading.split("|"), line.split("|"), strict=True))
    return cells[f" {column} "].partition("(")[0].strip()


def of(page):
    """By their names in the README, from the text of performance.md."""
    return {
        name: "".join(
            text + (_cell(page, field) if field else "")
            for text, field, _, _ in Formatter().parse(template)
        )
        for name, template in _PARTS.items()
    }
