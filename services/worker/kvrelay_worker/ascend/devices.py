"""Finds a rank's NPU and its address, from the user's settings or else from Ascend's tools."""

import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import NpuDevice
from kvrelay_worker.ascend.parsers import Chip, parse_chips, parse_field, parse_hccn_conf
from kvrelay_worker.ascend.rank_table import local_comm_res, parse_rank_table
from kvrelay_worker.ascend.text import checked_ip, read_text

log = logging.getLogger(__name__)

HCCN_CONF = Path("/etc/hccn.conf")
HCCN_TOOL = "/usr/local/Ascend/driver/tools/hccn_tool"
DEVICE_FILES = Path("/dev")

_TOOL_TIMEOUT_S = 30.0
_UNSUPPORTED_CHIPS = {"950": "use datadist:hixl", "310": "llm_datadist does not run on it"}
# vllm-ascend sets it in each rank, from the files at a connector's `ascend_local_comm_res_path`.
_HIXL_VARIABLE = "ASCEND_LOCAL_COMM_RES"
# With this, the library finds the NPU's endpoints itself.
_HIXL_BY_ITSELF = '{"version": "1.3"}'


@dataclass(frozen=True)
class DeviceHints:
    """The user's settings for the NPUs. Rank r takes entry r of a list, modulo its length."""

    physical_ids: Sequence[int] = ()
    addresses: Sequence[str] = ()
    rank_table: str = ""
    hccn_tool: str = ""


class _NoAnswer(Exception):
    """A tool or file is missing or lacks the answer, so the caller tries the next place."""


class _Unsupported(SetupError):
    """The NPU is of a kind that the datadist transport cannot use."""


def needs_hixl() -> bool:
    """Whether this machine's NPUs can link only by HIXL, or have been set up for that."""
    return bool(os.environ.get(_HIXL_VARIABLE)) or any("950" in chip.name for chip in _chips())


def hixl_resources(hints: DeviceHints) -> str:
    """What describes a rank's NPU to HIXL. Raises SetupError."""
    if hints != DeviceHints():
        raise SetupError(
            "HIXL takes no --device-ids, --device-ips, --rank-table or --hccn-tool;"
            f" describe the NPU with {_HIXL_VARIABLE}, or not at all"
        )
    return os.environ.get(_HIXL_VARIABLE) or _HIXL_BY_ITSELF


def describe_device(
    hints: DeviceHints, rank: int, ordinal: int, host_ip: str
) -> tuple[NpuDevice, str]:
    """A rank's NPU as far as it is known, and the table that describes it to llm_datadist.

    Without settings or npu-smi the table is empty, which leaves the search to the library: it can
    ask the driver, and so tell an A3 from an A2.
    """
    is_given = hints != DeviceHints()
    try:
        device = find_device(hints, rank, ordinal, host_ip)
    except SetupError as error:
        if is_given or isinstance(error, _Unsupported):
            raise
        log.warning("leaving it to llm_datadist to find the NPU. If links fail: %s", error)
        return NpuDevice(server_id=host_ip), ""
    if is_given or _chips():
        return device, local_comm_res(device)
    return device, ""


def find_device(hints: DeviceHints, rank: int, ordinal: int, host_ip: str) -> NpuDevice:
    """Describes a rank's NPU. `ordinal` is torch's index for it among the visible devices."""
    chips = _chips()
    if hints.physical_ids:
        physical_id = hints.physical_ids[rank % len(hints.physical_ids)]
    else:
        physical_id = _physical_id(chips, _logic_id(ordinal))
    chip = next((chip for chip in chips if chip.physical_id == physical_id), None)
    for family, why in _UNSUPPORTED_CHIPS.items():
        if chip and family in chip.name:
            raise _Unsupported(f"the datadist transport does not support {chip.name}: {why}")
    if hints.rank_table:
        device = _from_rank_table(Path(hints.rank_table), physical_id, host_ip)
    else:
        device = NpuDevice(server_id=host_ip, device_id=physical_id)
        if chip and chip.is_a3:
            device.super_pod_id, device.super_device_id = _super_pod(chip)
    if hints.addresses:
        device.device_ip = checked_ip(hints.addresses[rank % len(hints.addresses)], "a device IP")
    if not device.device_ip:
        device.device_ip = _address(physical_id, bool(chip and chip.is_a3), hints.hccn_tool)
    return device


def _run(*command: object) -> str:
    words = list(map(str, command))
    try:
        done = subprocess.run(
            words, capture_output=True, text=True, errors="replace", timeout=_TOOL_TIMEOUT_S
        )
    except FileNotFoundError:
        raise _NoAnswer(f"{words[0]} is missing") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NoAnswer(f"{words[0]} did not run ({error})") from None
    if done.returncode:
        said = " ".join((done.stdout + done.stderr).split())[:200]
        raise _NoAnswer(f"`{' '.join(words)}` failed ({said})")
    return done.stdout


def _chips() -> list[Chip]:
    try:
        return parse_chips(_run("npu-smi", "info", "-m"))
    except _NoAnswer:
        return []


def _logic_id(ordinal: int) -> int:
    """The id by which ASCEND_RT_VISIBLE_DEVICES names torch's device `ordinal`."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").strip()
    if not visible:
        return ordinal
    try:
        return int(visible.split(",")[ordinal])
    except (IndexError, ValueError):
        raise SetupError(f"ASCEND_RT_VISIBLE_DEVICES={visible} names no device {ordinal}") from None


def _physical_id(chips: Sequence[Chip], logic_id: int) -> int:
    if chips:
        by_logic_id = {chip.logic_id: chip.physical_id for chip in chips}
    else:
        # A container numbers the devices that it was given from 0; their files keep the host's ids.
        suffixes = (path.name.removeprefix("davinci") for path in DEVICE_FILES.glob("davinci*"))
        by_logic_id = dict(enumerate(sorted(int(s) for s in suffixes if s.isdigit())))
    if logic_id not in by_logic_id:
        source = "npu-smi lists" if chips else "npu-smi is missing or failed, and /dev has"
        raise SetupError(
            f"{source} no NPU with the logic id {logic_id};"
            " give each rank's physical id with --device-ids (the setting device_ids)"
        )
    return by_logic_id[logic_id]


def _super_pod(chip: Chip) -> tuple[str, str]:
    """The id of an A3 chip's super pod, and the chip's own id in it."""
    try:
        output = _run("npu-smi", "info", "-t", "spod-info", "-i", chip.card_id, "-c", chip.chip_id)
        pod_id = parse_field(output, "Super Pod ID")
        device_id = parse_field(output, "SDID")
        if not (pod_id and device_id):
            raise _NoAnswer("npu-smi's spod-info has no Super Pod ID and SDID")
    except _NoAnswer as error:
        raise SetupError(f"{error}; describe the NPUs with --rank-table instead") from None
    return pod_id, device_id


def _address(physical_id: int, is_a3: bool, hccn_tool: str) -> str:
    """An NPU's IP address, from the first of hccn_tool and hccn.conf that has one."""
    tool = hccn_tool or shutil.which("hccn_tool") or HCCN_TOOL

    def from_file() -> str:
        if not HCCN_CONF.exists():
            raise _NoAnswer(f"{HCCN_CONF} is missing")
        addresses = parse_hccn_conf(read_text(HCCN_CONF), str(HCCN_CONF))
        if physical_id not in addresses:
            raise _NoAnswer(f"{HCCN_CONF} has no address_{physical_id}")
        return addresses[physical_id]

    def from_tool(flags: str) -> str:
        output = _run(tool, "-i", physical_id, *flags.split(), "-g")
        address = parse_field(output, "ipaddr")
        if not address:
            raise _NoAnswer("hccn_tool shows no address")
        return checked_ip(address, "hccn_tool's answer")

    sources: list[Callable[[], str]] = [
        from_file,
        lambda: from_tool("-ip"),
        lambda: from_tool("-ip -inet6"),
    ]
    if is_a3:  # It links within its super pod through the virtual NIC.
        sources.insert(0, lambda: from_tool("-vnic"))
    causes = []
    for source in sources:
        try:
            return source()
        except _NoAnswer as error:
            causes.append(str(error))
    raise SetupError(
        f"found no address for NPU {physical_id}: {', and '.join(dict.fromkeys(causes))}."
        " Give each rank's address with --device-ips (the setting device_ips), or use --rank-table"
    )


def _from_rank_table(path: Path, physical_id: int, host_ip: str) -> NpuDevice:
    devices = parse_rank_table(read_text(path), str(path))
    servers = {device.server_id for device in devices}
    here = ({host_ip} & servers) or set(filter(_is_this_machine, servers))
    if len(here) != 1:
        raise SetupError(
            f"cannot tell which server in {path} is this machine; set --advertise-host"
            f" (the setting advertise_host) to one of: {', '.join(sorted(servers))}"
        )
    for device in devices:
        if device.server_id in here and device.device_id == physical_id:
            return device
    raise SetupError(f"{path} has no device {physical_id} on {here.pop()}")


def _is_this_machine(ip: str) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        try:
            probe.bind((ip, 0))
        except OSError:
            return False
    return True
