import json

import pytest

from kvrelay.fleet.document import fleet_document
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.fleet.reasons import Fallback
from kvrelay.serving_api.limits import MAX_JSON_DEPTH
from kvrelay.v1 import fleet_pb2 as pb
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.body import read_model_and_prefix
from kvrelay_gateway.routing.fleet import Fleet


def member(name, model="m", running=0, weights="w", state=pb.WORKER_STATE_READY, incarnation="1"):
    worker = pb.Worker(
        id=name,
        incarnation=incarnation,
        protocol_version=PROTOCOL_VERSION,
        endpoint="host:1",
        models=[model],
        identity=pb.ModelIdentity(weights=weights),
        transports=["tcp"],
    )
    status = pb.WorkerStatus(state=state, running_requests=running, queued_tokens=100 * running)
    status.role = pb.ROLE_PREFILL if name.startswith("p") else pb.ROLE_DECODE
    return pb.Member(worker=worker, status=status)


def fleet_of(*members):
    fleet = Fleet()
    fleet.apply(WatchWorkersResponse(snapshot=True, members=members))
    return fleet


def chosen(fleet, model="m"):
    choice = fleet.choose(model)
    return [view.worker.id for view in (choice.decode, *choice.prefills)]


def status_of(fleet, model):
    with pytest.raises(ApiError) as raised:
        fleet.choose(model)
    return raised.value.status


def test_least_loaded_workers_come_first():
    prefills = [member(f"p{load}", running=load) for load in (3, 1, 4, 2)]
    fleet = fleet_of(member("d1", running=2), member("d2", running=1), *prefills)
    assert chosen(fleet) == ["d2", "p1", "p2", "p3"]
    fleet.workers["d2"].in_flight = 2
    assert chosen(fleet)[0] == "d1"


def test_worker_keeps_no_part_of_the_message_that_listed_it():
    change, fleet = WatchWorkersResponse(members=[member("d1")]), Fleet()
    fleet.apply(change)
    change.members[0].worker.id = "changed in the message"
    assert fleet.workers["d1"].worker.id == fleet.workers["d1"].member.worker.id == "d1"


def test_own_requests_are_not_counted_twice():
    fleet = fleet_of(member("d1"), member("d2", running=3))
    fleet.workers["d1"].in_flight = 2
    fleet.apply(WatchWorkersResponse(members=[member("d1", running=2)]))
    assert chosen(fleet) == ["d1"]


def test_equally_loaded_workers_take_turns():
    fleet = fleet_of(member("d1"), member("d2"), member("p1"), member("p2"))
    assert [chosen(fleet)[:2] for _ in range(3)] == [["d1", "p1"], ["d2", "p2"], ["d1", "p1"]]


def test_request_goes_to_its_model_and_to_prefill_workers_with_the_same_weights():
    fleet = fleet_of(
        member("d1", "a", weights="a"),
        member("d2", "b", weights="b", running=9),
        member("p1", "a", weights="a"),
        member("p2", "b", weights="b", running=9),
        member("p3", "b", weights="tuned"),
    )
    assert (chosen(fleet, "a"), chosen(fleet, "b")) == (["d1", "p1"], ["d2", "p2"])
    assert status_of(fleet, "") == 400


def test_adapter_goes_only_to_workers_that_hold_the_same_one():
    members = [member(name) for name in ("d1", "d2", "p1", "p2", "p3")]
    for holder, digest in (members[1], "same"), (members[3], "another"), (members[4], "same"):
        holder.worker.models.append("adapter")
        holder.worker.adapters["adapter"] = digest
    assert chosen(fleet_of(*members), "adapter") == ["d2", "p3"]
    assert chosen(fleet_of(*members)) == ["d1", "p1", "p2", "p3"]


def test_fleet_document_names_the_field_that_keeps_workers_apart():
    members = [member("d"), member("p1"), member("p2", weights="new"), member("p3", weights="new")]
    document = fleet_document([*members, member("p4", "another model", weights="x")], None)
    assert document["unpaired"] == [
        {"prefill": ["p2", "p3"], "decode": ["d"], "field": "identity.weights"}
        | {"prefill_value": "new", "decode_value": "w"}
    ]


def test_draining_workers_get_nothing_new():
    draining = [member(name, state=pb.WORKER_STATE_DRAINING) for name in ("d1", "p1")]
    assert chosen(fleet_of(*draining, member("d2", running=9))) == ["d2"]


@pytest.mark.parametrize(
    ("prefills", "reason"),
    [
        ([], Fallback.NO_PREFILL_WORKER),
        ([member("p", "another", weights="x")], Fallback.NO_PREFILL_WORKER),
        ([member("p", weights="tuned")], Fallback.NO_COMPATIBLE_PREFILL_WORKER),
    ],
)
def test_missing_prefill_worker_has_a_reason(prefills, reason):
    assert fleet_of(member("d"), *prefills).choose("m").no_prefill_reason == reason


@pytest.mark.parametrize("model", ["", None, "unknown"])
def test_any_worker_answers_for_a_missing_or_unknown_name(model):
    assert chosen(fleet_of(member("d")), model) == ["d"]
    assert status_of(fleet_of(), model) == 503


def test_model_whose_workers_have_gone_is_unavailable_and_not_unknown():
    fleet = fleet_of(member("d1", "a"), member("d2", "b"))
    fleet.apply(WatchWorkersResponse(removed_ids=["d1"]))
    fleet.decoders()[0].answers = False
    fleet.forget_unlisted()
    assert status_of(fleet, "a") == 503


def test_unlisted_worker_is_a_last_resort_for_a_while_or_as_long_as_it_answers():
    now = 0
    fleet = Fleet(lambda: now)
    leaving = member("d3", state=pb.WORKER_STATE_DRAINING)
    fleet.apply(WatchWorkersResponse(members=[member("d1"), member("d2"), leaving, member("p")]))
    fleet.workers["d1"].answers = fleet.workers["d3"].answers = True
    fleet.apply(WatchWorkersResponse(snapshot=True))
    fleet.forget_unlisted()
    assert (fleet.workers, chosen(fleet), chosen(fleet)) == ({}, ["d1", "p"], ["d2", "p"])
    now = 6
    fleet.forget_unlisted()
    assert [chosen(fleet), chosen(fleet)] == [["d1"], ["d1"]]
    fleet.apply(WatchWorkersResponse(members=[member("d4", running=9)]))
    assert chosen(fleet) == ["d4"]


def test_worker_whose_relay_stream_has_failed_comes_last():
    fleet = fleet_of(member("d1"), member("d2", running=9))
    fleet.workers["d1"].answers = False
    assert chosen(fleet) == ["d2"]


def test_stream_moves_only_to_a_worker_with_the_same_weights():
    fleet = fleet_of(member("d1", weights="new"), member("d2", running=9))
    assert fleet.choose("m", like=member("gone").worker).decode.worker.id == "d2"


def test_worker_is_routed_by_the_role_in_its_status():
    fleet = fleet_of(member("d1"), changing := member("d2", running=9))
    for role, decoders, expected in (pb.ROLE_PREFILL, 1, ["d1", "d2"]), (pb.ROLE_DECODE, 2, ["d1"]):
        changing.status.role = role
        fleet.apply(WatchWorkersResponse(members=[changing]))
        assert (len(fleet.decoders()), chosen(fleet)) == (decoders, expected)


@pytest.mark.parametrize("role", [pb.ROLE_PREFILL, pb.ROLE_DECODE, pb.ROLE_BOTH])
def test_worker_without_an_endpoint_is_passed_over(role):
    stock = member("stock")
    stock.status.role, stock.worker.endpoint = role, ""
    assert chosen(fleet_of(stock, member("d", running=9))) == ["d"]


def test_restarted_worker_is_paired_afresh():
    fleet = fleet_of(member("d"), member("p"))
    assert chosen(fleet) == ["d", "p"]
    earlier = fleet.workers["p"]
    fleet.apply(WatchWorkersResponse(members=[member("p", weights="new", incarnation="2")]))
    assert earlier not in fleet
    assert chosen(fleet) == ["d"]


@pytest.mark.parametrize(
    ("body", "model"),
    [
        (b'{"messages": [{"model": "inner"}], "model": "m"}', "m"),
        (b'{"model": null}', ""),
        (b"{}", ""),
        (b'{"model": "m", "top_p": NaN}', None),
        ('{"model": "m"}'.encode("utf-8-sig"), None),
        (b'{"model": ["m"]}', None),
        (b"[]", None),
        (b"\xff", None),
    ],
)
def test_model_is_read_from_the_body(body, model):
    assert read_model_and_prefix(body)[0] == model


@pytest.mark.parametrize(
    "text",
    [
        "[" * 300,
        '\\"[' * 300,
        "]" * 300 + "\\",
        "\u225b" * 300,
        "[" * (1 << 20),
        '\\"[' * (1 << 19),
    ],
    ids=len,
)
def test_nesting_is_limited_whatever_the_strings_hold(text):
    def body(depth):
        value = [text] if depth % 2 else {text: 1}
        for _ in range(depth - 2):
            value = [value]
        return json.dumps({"text": text, "deep": value, "model": "m"}, ensure_ascii=False).encode()

    assert read_model_and_prefix(body(MAX_JSON_DEPTH))[0] == "m"
    with pytest.raises(ApiError, match="nested over the limit of 128"):
        read_model_and_prefix(body(MAX_JSON_DEPTH + 1))


def test_nesting_is_limited_in_utf_16_too():
    text = json.dumps({"text": "\u225b[" * 300}, ensure_ascii=False)
    assert read_model_and_prefix(text.encode("utf-16"))[0] is None
    with pytest.raises(ApiError, match="nested"):
        read_model_and_prefix(('["\u2200",' + "[" * 200).encode("utf-16"))
