"""Parses hccn.conf and the output of npu-smi and hccn_tool. No I/O."""

import re
from dataclasses import dataclass

from kvrelay.errors import SetupError
from kvrelay_worker.ascend.text import checked_ip

_COLUMNS = re.compile("NPU ID|Slot ID|Chip Logic ID|Chip Phy-ID|Chip ID|Chip Name")
_ADDRESS_KEY = re.compile(r"(address|ipv6address)_([0-9]+)")


@dataclass(frozen=True)
class Chip:
    """One NPU, as a row of `npu-smi info -m` describes it."""

    card_id: int
    chip_id: int
    # The id by which ASCEND_RT_VISIBLE_DEVICES names the chip.
    logic_id: int
    physical_id: int
    name: str
    is_a3: bool


def parse_chips(output: str) -> list[Chip]:
    """Reads `npu-smi info -m`, whose columns differ between generations."""
    lines = output.splitlines()
    start = next((i for i, line in enumerate(lines) if "Chip Name" in line), None)
    if start is None:
        raise SetupError(f"npu-smi printed no table of chips: {output.strip()[:200]!r}")
    columns = _COLUMNS.findall(lines[start])
    chips: list[Chip] = []
    for line in filter(str.strip, lines[start + 1 :]):
        # The name comes last, and may hold a space.
        row = dict(zip(columns, line.split(None, len(columns) - 1), strict=False))
        if row.get("Chip Name", "").strip().lower() == "mcu":
            continue
        try:
            if _COLUMNS.sub("", lines[start]).strip():
                raise ValueError("a column is unknown, so the others cannot be told apart")
            chip = Chip(
                card_id=int(row["NPU ID"]),
                chip_id=int(row["Chip ID"]),
                logic_id=int(row.get("Chip Logic ID", len(chips))),
                physical_id=int(row.get("Chip Phy-ID", row["NPU ID"])),
                name=row["Chip Name"].strip(),
                is_a3="Chip Phy-ID" in row and "Slot ID" not in row,
            )
        except (KeyError, ValueError):
            row_text = " ".join(line.split())
            header = " ".join(lines[start].split())
            raise SetupError(f"cannot read npu-smi's row {row_text!r} under {header!r}") from None
        chips.append(chip)
    return chips


def parse_field(output: str, name: str) -> str | None:
    """The value after "name:", which is how npu-smi and hccn_tool print a field."""
    found = re.search(rf"\b{re.escape(name)}[ \t]*:[ \t]*(\S+)", output)
    return found[1] if found else None


def parse_hccn_conf(text: str, source: str) -> dict[int, str]:
    """Maps each physical id to its NPU's address. As in llm_datadist, IPv4 wins over IPv6."""
    found: dict[str, dict[int, str]] = {"ipv6address": {}, "address": {}}
    for number, raw in enumerate(text.splitlines(), 1):
        line = re.split(r"(?:^|\s)[#;]", raw, maxsplit=1)[0].strip()
        key, equals, value = line.partition("=")
        key = key.strip().lower().removeprefix("export ")
        value = value.strip().strip("\"'")
        match = _ADDRESS_KEY.fullmatch(key)
        if not (equals and match):
            if re.search(r"(?<![a-z_])address[\W_]*\d", key):
                raise SetupError(f"{source} line {number} is not address_N=IP: {line!r}")
            continue
        if not value:
            continue
        address = checked_ip(value, f"{source} line {number}: {key}")
        if found[match[1]].setdefault(int(match[2]), address) != address:
            raise SetupError(f"{source} line {number} gives {key} a second, different value")
    return found["ipv6address"] | found["address"]
