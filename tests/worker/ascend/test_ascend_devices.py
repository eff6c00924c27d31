"""Device discovery, with shell scripts in the place of the NPU tools."""

import json

import pytest

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import NpuDevice
from kvrelay_worker.ascend import devices
from kvrelay_worker.ascend.devices import DeviceHints, find_device
from kvrelay_worker.ascend.parsers import parse_chips, parse_hccn_conf
from kvrelay_worker.ascend.rank_table import format_rank_table, local_comm_res, parse_rank_table
from kvrelay_worker.doctor import check_npu
from kvrelay_worker.settings import ConnectorSettings
from tests.support.ranks import DOUBLES, DOUBLES_ENVIRONMENT

HOST = "192.0.2.200"
A2_HEADER = "\tNPU ID     Chip ID     Chip Logic ID     Chip Name\n"
A3 = (
    "\tNPU ID   Chip ID   Chip Logic ID   Chip Phy-ID   Chip Name\n"
    "\t0   0   0   0   Ascend910\n\t0   1   1   1   Ascend910\n\t0   2   -   -   Mcu\n"
    "\t1   0   2   2   Ascend910\n\t1   1   3   3   Ascend910\n\t-1  0   -   -   Mcu\n"
)
ASCEND_950 = "\tNPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n\t1  1  0  1  Ascend950DT\n"
ON_A2 = NpuDevice(server_id=HOST, device_id=3, device_ip="192.0.2.3")
ON_A3 = NpuDevice(
    server_id=HOST, device_id=3, device_ip="192.0.2.33", super_pod_id="0", super_device_id="4259843"
)


def a2(physical_ids):
    rows = (
        f"\t{id}  0  {n}  Ascend 910B3 \n\t{id}  1  -  Mcu\n" for n, id in enumerate(physical_ids)
    )
    return A2_HEADER + "".join(rows)


class Machine:
    """Starts with no tools, no hccn.conf and no device files."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(devices, "HCCN_CONF", folder / "hccn.conf")
        monkeypatch.setattr(devices, "HCCN_TOOL", str(folder / "hccn_tool"))
        monkeypatch.setattr(devices, "DEVICE_FILES", folder)

    def tool(self, name, answers, otherwise="Get ipconf failed, because no ip was preset there!"):
        cases = "".join(f"'{arguments}') echo '{text}';;\n" for arguments, text in answers.items())
        script = f"#!/bin/sh\ncase \"$*\" in\n{cases}*) echo '{otherwise}'; exit 13;;\nesac\n"
        self.write(name, script).chmod(0o755)

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def find(self, ordinal=0, rank=0, **hints):
        return find_device(DeviceHints(**hints), rank, ordinal, HOST)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("output", "ids"),
    [
        (a2(range(16)), [(n, n) for n in range(16)]),
        (a2([8, 9]), [(0, 8), (1, 9)]),
        (A3, [(n, n) for n in range(4)]),
        (ASCEND_950, [(0, 1)]),
    ],
)
def test_chips_are_read_by_column_name(output, ids):
    assert [(chip.logic_id, chip.physical_id) for chip in parse_chips(output)] == ids


@pytest.mark.parametrize(
    "output",
    [
        "dcmi module initialize failed",
        A2_HEADER + "\t0  0  Ascend910B\n",
        "\tNPU ID  Board ID  Chip ID  Chip Logic ID  Chip Name\n\t0  7  0  0  Ascend910B\n",
    ],
)
def test_table_of_chips_that_is_not_understood_is_refused(output):
    with pytest.raises(SetupError, match="npu-smi"):
        parse_chips(output)


def test_visible_devices_count_in_the_containers_logic_ids(machine, monkeypatch):
    machine.tool("npu-smi", {"info -m": a2([3, 4, 5, 6, 7])})
    machine.write("hccn.conf", "".join(f"address_{n}=192.0.2.{n}\n" for n in range(8)))
    assert machine.find() == ON_A2
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2, 4")
    assert [machine.find(ordinal).device_ip for ordinal in (0, 1)] == ["192.0.2.5", "192.0.2.7"]
    with pytest.raises(SetupError, match="names no device 2"):
        machine.find(2)


def test_file_is_asked_before_the_tool(machine):
    machine.tool("npu-smi", {"info -m": a2([3, 4, 5])})
    machine.write("hccn.conf", "address_3=192.0.2.3\n")
    answers = {f"-i {n} -ip -g": "ipaddr:192.0.2.99\nnetmask:255.255.255.0" for n in (3, 4)}
    machine.tool("hccn_tool", answers | {"-i 5 -ip -inet6 -g": "ipaddr:2001:db8::5"})
    found = [machine.find(ordinal).device_ip for ordinal in range(3)]
    assert found == ["192.0.2.3", "192.0.2.99", "2001:db8::5"]


def test_a3_has_a_super_pod_and_a_virtual_nic(machine):
    pod = "\tSDID                : 4259843\n\tSuper Pod Size      : 384\n\tSuper Pod ID        : 0"
    machine.tool("npu-smi", {"info -m": A3, "info -t spod-info -i 1 -c 1": pod})
    machine.tool("hccn_tool", {"-i 3 -vnic -g": "vnic link status: UP\nvnic ipaddr: 192.0.2.33"})
    machine.write("hccn.conf", "address_3=192.0.2.3\n")
    assert machine.find(3) == ON_A3
    table = json.loads(local_comm_res(ON_A3))
    assert table["version"] == "1.2"
    assert table["super_pod_list"] == [{"super_pod_id": "0", "server_list": [{"server_id": HOST}]}]
    assert table["server_list"][0]["device"][0]["super_device_id"] == "4259843"


def test_without_tools_the_error_asks_for_addresses_and_those_serve(machine):
    with pytest.raises(SetupError, match=r"npu-smi is missing.*--device-ids"):
        machine.find()
    for name in "davinci10", "davinci3", "davinci_manager":
        machine.write(name, "")
    with pytest.raises(
        SetupError, match=r"hccn.conf is missing.*hccn_tool is missing.*--device-ips"
    ):
        machine.find()
    assert machine.find(addresses=["192.0.2.3"]) == ON_A2
    assert machine.find(ordinal=1, addresses=["192.0.2.3"]).device_id == 10
    assert machine.find(rank=3, physical_ids=[9, 3], addresses=["192.0.2.9", "192.0.2.3"]) == ON_A2


def test_each_data_parallel_engine_takes_the_next_devices_in_the_lists(machine):
    ips = tuple(f"192.0.2.{n}" for n in range(4, 8))
    settings = ConnectorSettings(
        registry="host:1", worker_id="w", device_ids=(4, 5, 6, 7), device_ips=ips
    )
    found = [
        find_device(settings.for_engine(engine, 2).for_rank(rank).hints, rank, rank, HOST)
        for engine in (0, 1)
        for rank in (0, 1)
    ]
    assert [(d.device_id, d.device_ip) for d in found] == list(zip(range(4, 8), ips, strict=True))


def test_device_without_an_address_is_reported_in_the_tools_words(machine):
    machine.tool("npu-smi", {"info -m": a2([0])})
    machine.tool("hccn_tool", {})
    with pytest.raises(SetupError, match="no ip was preset"):
        machine.find()


def test_unsupported_chip_is_refused_by_name(machine):
    machine.tool("npu-smi", {"info -m": ASCEND_950})
    with pytest.raises(SetupError, match="does not support Ascend950DT"):
        machine.find()


@pytest.mark.parametrize(
    "content",
    [
        b"netmask_3=255.255.255.0\naddress_3=192.0.2.3\naddress_30=192.0.2.30\ngateway_3=192.0.2.1",
        b"\xef\xbb\xbfaddress_3=192.0.2.3\r\n\r\n",
        "address_3=192.0.2.3\n".encode("utf-16"),
        b"# caf\xe9\n#address_3=192.0.2.9\n  ADDRESS_3 = '192.0.2.3'  # moved\n",
        b"address_3=192.0.2.3\nIPv6address_3=2001:db8::3\naddress_3=192.0.2.3\n",
    ],
)
def test_hccn_conf_as_people_save_it(machine, content):
    machine.write("hccn.conf", content)
    assert machine.find(physical_ids=[3]) == ON_A2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("address_0=192.0.2.1\naddress_0=192.0.2.2", "line 2 gives address_0 a second"),
        ("\naddress_0=192.0.2", "line 2: address_0 is '192.0.2', which is not an IP"),
        ("address_0: 192.0.2.1", "line 1 is not address_N=IP"),
    ],
)
def test_doubtful_hccn_conf_is_refused_by_line(text, cause):
    with pytest.raises(SetupError, match=cause):
        parse_hccn_conf(text, "hccn.conf")


def test_rank_table_that_is_written_can_be_read(machine):
    elsewhere = NpuDevice(server_id="192.0.2.201", device_id=3, device_ip="192.0.2.13")
    text = format_rank_table([elsewhere], [ON_A3])
    table = json.loads(text)
    assert (table["version"], table["server_count"], table["status"]) == ("1.2", "2", "completed")
    entry = {"server_id": "192.0.2.201", "device_id": "3", "device_ip": "192.0.2.13"}
    assert table["prefill_device_list"] == [entry | {"cluster_id": "1"}]
    assert table["decode_device_list"][0]["cluster_id"] == "2"
    path = str(machine.write("table.json", text))
    assert machine.find(physical_ids=[3], rank_table=path) == ON_A3
    with pytest.raises(SetupError, match=f"has no device 4 on {HOST}"):
        machine.find(physical_ids=[4], rank_table=path)


def test_rank_table_server_is_this_machines_address_or_is_asked_for(machine):
    def find(server_id):
        device = NpuDevice(server_id=server_id, device_id=3, device_ip="192.0.2.3")
        path = machine.write("table.json", format_rank_table([device], []))
        return machine.find(physical_ids=[3], rank_table=str(path))

    assert find("127.0.0.1").server_id == "127.0.0.1"
    with pytest.raises(SetupError, match=r"set --advertise-host.*192\.0\.2\.201"):
        find("192.0.2.201")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version"', "version", "is not JSON"),
        ("decode_device_list", "server_list", "must be an object with the lists"),
        ("completed", "initializing", "has the status 'initializing'"),
        ('"device_id": "3"', '"device_id": "3.5"', r"list\[0\].device_id is '3.5'"),
        ('"device_id": "3"', '"device_id": "3", "device_id": "4"', "device_id two values"),
        ("192.0.2.33", "", r"list\[0\] has no device_ip"),
        ("super_pod_id", "superPodId", "has no super_pod_id"),
    ],
)
def test_doubtful_rank_table_is_refused_with_its_cause(old, new, cause):
    with pytest.raises(SetupError, match=cause):
        parse_rank_table(format_rank_table([ON_A3], []).replace(old, new), "table.json")


def test_rank_table_may_have_numbers_for_its_strings():
    text = format_rank_table([ON_A3], []).replace('"3"', "3").replace('"0"', "0")
    assert parse_rank_table(text, "table.json") == [ON_A3]


def test_doctor_names_the_missing_library_or_finds_the_first_npu(monkeypatch):
    with pytest.raises(SetupError, match="torch_npu is missing; it comes with vllm-ascend"):
        check_npu()
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setenv("PATH", DOUBLES_ENVIRONMENT["PATH"])
    assert check_npu() == "device 4 has the address 192.0.2.4"
