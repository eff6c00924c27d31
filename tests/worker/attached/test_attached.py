"""Attached workers, as real processes, before small HTTP servers that record what they are sent."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.fleet import MARKER, Fleet
from harness.processes import eventually, run_kvrelay
from kvrelay.errors import SetupError
from kvrelay.fleet.reasons import LocalPrefill
from kvrelay_worker.attached import bodies, weights
from kvrelay_worker.local_prefill import local_reason

OFFER = {"do_remote_prefill": True, "remote_host": "0.0.0.0", "remote_block_ids": [[4, 5]], "x": 1}
CHAT = {"messages": [{"role": "user", "content": "hello"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(
            200,
            {
                "data": [{"id": "model", "root": self.server.root, "max_model_len": 512}],
                "version": "0.32.0",
            },
        )

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if request == MARKER:
            self._reply(200, {})
            return
        self.server.requests.append((self.headers, request))
        params = request.get("kv_transfer_params") or {}
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        error = {"error": {"code": status}}
        if request.get("stream"):
            last = error if status != 200 else {"choices": [{"delta": {"content": "hi"}}]}
            self._reply(200, {"choices": [{"delta": {"role": "assistant"}}]}, last)
        elif status != 200:
            self._reply(status, error)
        else:
            self._reply(
                200, {"kv_transfer_params": OFFER if params.get("do_remote_decode") else None}
            )

    def _reply(self, status, *items):
        is_stream = len(items) > 1
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        form = "data: {}\n\n" if is_stream else "{}"
        self.wfile.write("".join(form.format(json.dumps(item)) for item in items).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(contextlib.closing(Fleet(tmp_path_factory.mktemp("attached"))))
        (model := tmp_path_factory.mktemp("model")).joinpath("a.safetensors").write_bytes(b"1")
        for name in "prefill", "decode":
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            server.root = str(model)
            setattr(fleet, name, server)
            fleet.attach(name, f"http://127.0.0.1:{server.server_port}/v1")
        fleet.wait_for("prefill", "decode")
        yield fleet


@pytest.fixture
def fleet(_fleet):
    for server in _fleet.prefill, _fleet.decode:
        server.requests, server.statuses = [], []
    # A peer whose handoffs fail three times in a row is avoided.
    with _fleet.counting(pulls=1):
        chat(_fleet)
    _fleet.prefill.requests, _fleet.decode.requests = [], []
    return _fleet


def chat(fleet, **fields):
    return fleet.http.post("/v1/chat/completions", json=CHAT | fields)


def test_worker_reports_its_servers_length_limit(fleet):
    assert {worker["max_model_len"] for worker in fleet.workers().values()} == {512}


def test_two_step_exchange(fleet):
    fields = {"stream": True, "stream_options": {}, "max_completion_tokens": 9, "min_tokens": 5}
    with fleet.counting(pulls=1, pulled_blocks=2):
        response = chat(fleet, kv_transfer_params={"remote_host": "a client's choice"}, **fields)
    ((first_headers, first),), ((second_headers, second),) = (
        fleet.prefill.requests,
        fleet.decode.requests,
    )
    params = first.pop("kv_transfer_params")
    assert (params["do_remote_decode"], params["remote_host"]) == (True, None)
    assert first == CHAT | {"stream": False, "max_tokens": 1, "max_completion_tokens": 1}
    assert second == CHAT | fields | {"kv_transfer_params": OFFER | {"remote_host": "127.0.0.1"}}
    assert first_headers["x-request-id"]
    assert first_headers["x-request-id"] == second_headers["x-request-id"]
    assert '"hi"' in response.text


@pytest.mark.parametrize(
    ("server", "status", "stream", "reason"),
    [
        ("prefill", 500, False, "prefill_failed"),
        ("prefill", 400, False, "prefill_refused"),
        ("decode", 500, False, "pull_failed"),
        ("decode", 500, True, "pull_failed"),
    ],
)
def test_failed_step_is_recomputed_and_counted(fleet, server, status, stream, reason):
    getattr(fleet, server).statuses.append(status)
    with fleet.counting(**{reason: 1}):
        response = chat(fleet, stream=stream)
    assert (response.status_code, response.text.count("assistant")) == (200, stream)
    assert "error" not in response.text
    assert fleet.decode.requests[-1][1] == CHAT | {"stream": stream}


@pytest.mark.parametrize("expected", [{}, {"pulls": 1}])
def test_counting_fails_on_a_fallback_that_no_heartbeat_has_brought_yet(fleet, expected):
    with pytest.raises(AssertionError, match="prefill_failed"), fleet.counting(**expected):
        if expected:
            before = fleet.counters()
            chat(fleet)
            eventually(lambda: fleet.counters() - before)
        fleet.prefill.statuses.append(500)
        chat(fleet)


def test_counting_leaves_out_earlier_counts_that_no_heartbeat_has_brought_yet(fleet):
    chat(fleet)
    with fleet.counting(pulls=1):
        chat(fleet)


def test_clients_error_is_passed_on_and_is_no_fallback(fleet):
    fleet.prefill.statuses, fleet.decode.statuses = [400], [400]
    with fleet.counting(pulls=1):
        assert [chat(fleet).status_code for _ in range(2)] == [400, 200]


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"prompt": "x" * 40}, None),
        ({"prompt": "x" * 39}, LocalPrefill.SHORT_PROMPT),
        ({"prompt": [1] * 10, "n": 1, "echo": True}, None),
        ({"prompt": [1] * 10, "echo": True, "logprobs": 0}, LocalPrefill.PROMPT_LOGPROBS),
        ({"prompt": [1] * 10, "prompt_logprobs": 0}, LocalPrefill.PROMPT_LOGPROBS),
        ({"prompt": [1] * 10, "n": "2"}, LocalPrefill.SEVERAL_CHOICES),
        ({"prompt": [1] * 10, "truncate_prompt_tokens": -1}, LocalPrefill.TRUNCATED_PROMPT),
        ({"prompt_embeds": "AAAA"}, LocalPrefill.PROMPT_EMBEDS),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, LocalPrefill.MEDIA),
        ({"messages": 5, "prompt": {}}, LocalPrefill.SHORT_PROMPT),
    ],
)
def test_reason_to_prefill_locally(request_, reason):
    assert local_reason(bodies.facts("/v1/completions", request_), 10) == reason


def test_host_that_the_server_names_is_kept():
    assert bodies.with_routable_host({"remote_host": "node-1"}, "other")["remote_host"] == "node-1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a model"),
        (["model", "--attach", "http://h"], "must be the folder of the server's weights"),
        (["--attach", "http://h", "--", "--enforce-eager"], "either a model"),
        (["--attach", "h:1"], "must look like"),
    ],
)
def test_bad_arguments_give_one_line(arguments, cause):
    (line,) = run_kvrelay("worker", "--role", "decode", *arguments).stderr.splitlines()
    assert cause in line


def test_worker_whose_id_is_taken_drains_and_exits_saying_why(fleet):
    first = fleet.processes["decode"]
    second = fleet.attach("decode", f"http://127.0.0.1:{fleet.decode.server_port}/v1")
    assert first.popen.wait(30) == 1
    assert "draining for up to" in first.log()
    assert "kvrelay: error: a newer worker" in first.log()
    eventually(lambda: fleet.workers()["decode"]["pid"] == second.popen.pid)
    assert chat(fleet).status_code == 200


def test_attached_servers_weights_are_known_by_their_files_and_never_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SetupError, match="no weight files of org/m here"):
        weights.digest_of("org/m")
    one, two = (tmp_path / "models--org--m/snapshots" / name for name in "12")
    one.mkdir(parents=True)
    (one / "a.safetensors").write_bytes(b"1")
    assert weights.digest_of("org/m") == weights.digest_of(str(one))
    two.mkdir()
    (two / "a.safetensors").write_bytes(b"2")
    assert weights.digest_of(str(one)) != weights.digest_of(str(two))
    with pytest.raises(SetupError, match="several revisions"):
        weights.digest_of("org/m")
