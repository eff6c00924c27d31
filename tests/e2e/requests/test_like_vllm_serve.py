"""A fleet has a plain server's routes, headers and metrics."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.fleet import Fleet, PlainServer, Server
from harness.models import story
from harness.processes import KVRELAY, Process, environment, eventually, free_port
from kvrelay.serving_api.routes import REFUSALS
from tests.support import server_surface
from tests.support.answers import comparable
from tests.support.metrics import Scrape
from tests.support.tools import ROOT, run

pytestmark = pytest.mark.slow

ORIGIN = "https://app.example"
FLAGS = [
    *("--enable-tokenizer-info-endpoint", "--enable-per-request-metrics"),
    *("--allowed-origins", json.dumps([ORIGIN]), "--enable-request-id-headers"),
]
STORE = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
MESSAGES = [{"role": "user", "content": "Tell me about the river, and the town by the river."}]
GREEDY = {"model": "model", "temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def servers(tmp_path_factory, random_llama):
    folder = tmp_path_factory.mktemp("like-vllm")
    with (
        contextlib.closing(PlainServer(random_llama, folder, FLAGS, **STORE)) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        for name in (names := ("prefill", "decode-1", "decode-2")):
            fleet.add_worker(name, random_llama, [], FLAGS, **STORE)
        fleet.wait_for(*names)
        yield fleet, plain.wait_until_ready()


def test_every_operation_of_a_plain_server_gets_its_status_and_headers(servers):
    fleet, plain = servers
    schema = plain.http.get("/openapi.json").json()
    left_out = schema["paths"].keys() - fleet.http.get("/openapi.json").json()["paths"].keys()
    assert left_out == schema["paths"].keys() & REFUSALS.keys()
    calls = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    assert len(calls) > 15 and all(server_surface.is_known(path) for _, path in calls)
    headers = {"origin": ORIGIN, "x-request-id": "mine"}
    for method, path in [*calls, ("get", "/docs"), ("get", "/nothing")]:
        url, body = path.replace("{response_id}", "x"), {} if method == "post" else None
        ours = fleet.http.request(method, url, json=body, headers=headers)
        if ours.status_code != 403:
            theirs = plain.http.request(method, url, json=body, headers=headers)
            assert ours.status_code == theirs.status_code, (path, ours.text)
        for name, value in ("access-control-allow-origin", ORIGIN), ("x-request-id", "mine"):
            assert ours.headers[name] == value, path


@pytest.mark.parametrize(
    ("path", "body", "pulls"),
    [
        ("/tokenize", {"messages": MESSAGES}, 0),
        ("/detokenize", {"tokens": story(9)}, 0),
        ("/invocations", GREEDY | {"messages": MESSAGES}, 1),
        ("/v1/chat/completions/batch", GREEDY | {"messages": [MESSAGES]}, 1),
    ],
)
def test_route_gives_a_plain_servers_answer(servers, salt, path, body, pulls):
    fleet, plain = servers
    with fleet.counting(**{"pulls": pulls} if pulls else {}):
        ours, theirs = (s.http.post(path, json=body | {"cache_salt": salt}) for s in servers)
    assert ours.status_code == 200, ours.text
    ours, theirs = (answer.json() | {"metrics": None} for answer in (ours, theirs))
    assert comparable(ours) == comparable(theirs)
    assert fleet.http.get("/tokenizer_info").json() == plain.http.get("/tokenizer_info").json()


def counts_of(server):
    """Every counter and bucket that does not depend on time, of those that a gateway has."""
    scrape = Scrape(server.http.get("/metrics").text)
    return {
        (sample.name, sample.labels.get("le"), sample.labels.get("finished_reason")): sample.value
        for sample in scrape.samples
        if sample.name.startswith("vllm:") and sample.name.endswith(("_total", "_bucket", "_sum"))
        if "seconds" not in sample.name or sample.labels.get("le") == "+Inf"
    }


def test_same_traffic_gives_the_same_counts(servers, salt):
    fleet, plain = servers
    at_start = fleet.baseline()
    options = {"cache_salt": salt, "max_tokens": 12, "ignore_eos": True}
    stop = plain.complete(story(90, 9), **options | {"cache_salt": "x"})["choices"][0]["text"][9:12]
    risen = []
    for server in servers:
        before = counts_of(server)
        for stream in False, True:
            server.complete([story(70, stream), story(40, 2 + stream)], stream=stream, **options)
            server.complete(story(20, 4 + stream), stream=stream, n=3, temperature=1, **options)
            server.complete(story(50, 6 + stream), stream=stream, **options | {"max_tokens": 1})
        server.complete(story(100, 1), stream=True, **options)  # The first 64 are cached.
        server.complete(story(90, 9), stream=True, stop=stop, **options)
        server.http.post("/v1/completions", json={"prompt": story(600)})  # It is too long.
        risen.append({key: value - before[key] for key, value in counts_of(server).items()})
    ours, theirs = risen
    assert ours == {key: theirs[key] for key in ours}
    assert ours["vllm:request_success_total", None, "stop"] == 1
    assert ours["vllm:prefix_cache_hits_total", None, None] == 64
    assert fleet.risen_since(at_start)["ended_at_first_token"] == 2


def test_time_at_prefill_counts_as_waiting_and_in_the_first_tokens(servers, salt):
    fleet, _ = servers

    def gauges():
        scrape = Scrape(fleet.http.get("/metrics").text)
        return [scrape.sum(f"vllm:num_requests_{kind}") for kind in ("waiting", "running")]

    with ThreadPoolExecutor() as pool, fleet.counting(pulls=3):
        with fleet.processes["prefill"].frozen():
            calls = [pool.submit(fleet.complete, story(500, n), cache_salt=salt) for n in range(3)]
            eventually(lambda: gauges() == [3, 0])
        answers = [call.result()["metrics"] for call in calls]
    assert gauges() == [0, 0]
    until_pulled_ms = [
        sum(
            stage["duration_ms"]
            for stage in request["stages"]
            if stage["name"] in ("prefill", "pull")
        )
        for request in fleet.document()["requests"][:3]
    ]
    reported_ms = [times["queue_time_ms"] + times["time_to_first_token_ms"] for times in answers]
    assert sum(reported_ms) >= sum(until_pulled_ms)


def test_beam_search_needs_one_handoff(servers, salt):
    fleet, plain = servers
    options = {"use_beam_search": True, "n": 3, "max_tokens": 8, "cache_salt": salt}
    with fleet.counting(pulls=1, beam_step=21):
        answer = fleet.complete(story(70), **options)
    assert comparable(answer["choices"]) == comparable(
        plain.complete(story(70), **options)["choices"]
    )
    row = fleet.document()["requests"][0]
    for name in "prompt_tokens", "completion_tokens":
        assert row[name] == answer["usage"][name]


def test_stored_and_background_responses_work_through_any_gateway(servers, tmp_path):
    fleet, plain = servers
    other = Server(free_port())
    command = [*KVRELAY, "gateway", "--registry", fleet.registry, "--port", other.port]
    options = {"model": "model", "temperature": 0, "max_output_tokens": 6}

    def conversation(first, second):
        one = first.openai.responses.create(input=MESSAGES, **options)
        assert second.openai.responses.retrieve(one.id).output_text == one.output_text
        two = second.openai.responses.create(
            input="Go on.", previous_response_id=one.id, background=True, **options
        )
        eventually(lambda: first.openai.responses.retrieve(two.id).usage)
        two = second.openai.responses.retrieve(two.id)
        return one.output_text, two.output_text, two.status, two.usage.input_tokens

    with contextlib.closing(Process(command, tmp_path / "gateway.log")) as process:
        process.wait_until(lambda: other.answers("/ready"))
        with fleet.counting(pulls=2):
            assert conversation(fleet, other) == conversation(plain, plain)
        assert Scrape(other.http.get("/metrics").text).sum("vllm:generation_tokens_total") == 6
        with fleet.processes["prefill"].frozen():
            waiting = fleet.openai.responses.create(input=MESSAGES, background=True, **options)
            assert other.openai.responses.cancel(waiting.id).status == "cancelled"
        eventually(lambda: not any(w["running_requests"] for w in fleet.workers().values()))
        with pytest.raises(openai.NotFoundError):
            other.openai.responses.retrieve("resp_unknown")


def test_lm_eval_runs_with_its_remote_tokenizer(servers, tmp_path):
    questions = [{"q": f"Which of the {n} rivers is by the town?", "a": n % 2} for n in range(4)]
    (tmp_path / "data.json").write_text(json.dumps(questions))
    task = {"task": "rivers", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "data.json")}}
    task |= {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "a"}
    (tmp_path / "rivers.yaml").write_text(json.dumps(task | {"doc_to_choice": ["this", "that"]}))
    variables = environment(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hf"))
    variables["PYTHONPATH"] = str(ROOT / ".venv/lm-eval")

    def evaluate(server):
        model = f"model=model,base_url={server.url}/v1/completions,tokenizer_backend=remote"
        output = tmp_path / str(server.port)
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions"]
        command += ["--model_args", model, "--tasks", tmp_path / "rivers.yaml"]
        run(*command, "--log_samples", "--output_path", output, env=variables, cwd=tmp_path)
        (samples,) = output.rglob("samples_*.jsonl")
        rows = map(json.loads, samples.read_text().splitlines())
        return [float(score) for row in rows for score, _ in row["filtered_resps"]]

    with ThreadPoolExecutor() as pool:
        scores = list(pool.map(evaluate, servers))
    assert len(scores[0]) == 8 and scores[0] == pytest.approx(scores[1], abs=1e-3)
