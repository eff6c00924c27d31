"""Prompts with images, through the gateway. The tests run in order, on one fleet."""

import base64
import contextlib
import io
import random

import msgspec
import openai
import pytest
from PIL import Image
from vllm.v1 import serial_utils

from harness.fleet import Fleet, PlainServer
from harness.models import save_random_idefics
from kvrelay.cli.role import change_role
from kvrelay.cli.source import FleetSource
from kvrelay.v1.worker_pb2 import MediaItem
from kvrelay_worker.vllm_frontend import media
from tests.support.answers import assert_same, joined, text_of

pytestmark = pytest.mark.slow

FLAGS = ["--skip-mm-profiling", "--worker-extension-cls", "tests.support.encoder_log.Loaded"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    model = save_random_idefics(folder / "model")
    with (
        contextlib.closing(PlainServer(model, folder, FLAGS)) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        fleet.model = model
        fleet.add_worker("prefill", model, vllm_flags=FLAGS)
        fleet.relay = fleet.add_meddled_decode_worker("decode", model, vllm_flags=FLAGS)
        fleet.wait_for("prefill", "decode")
        yield fleet, plain.wait_until_ready()


def about(*seeds, question="What is this?"):
    parts = []
    for seed in seeds:
        file = io.BytesIO()
        Image.frombytes("RGB", (64, 64), random.Random(seed).randbytes(64 * 64 * 3)).save(
            file, "PNG"
        )
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def ask_both(servers, messages, **options):
    fleet, plain = servers
    with fleet.counting(pulls=1):
        answer = fleet.chat(messages, logprobs=True, **options)
    assert_same(answer["choices"], plain.chat(messages, logprobs=True, **options)["choices"])
    return answer


def encoded(fleet, name):
    return fleet.processes[name].log().count("the encoder ran")


@pytest.mark.quick
def test_images_with_equal_tokens_share_no_kv_and_decode_runs_no_encoder(servers):
    before = {name: encoded(servers[0], name) for name in ("prefill", "decode")}
    answers = [ask_both(servers, about(*seeds), return_token_ids=True) for seeds in ([1], [2])]
    assert answers[0]["prompt_token_ids"] == answers[1]["prompt_token_ids"]
    assert text_of(answers[0]) != text_of(answers[1])
    assert {name: encoded(servers[0], name) - n for name, n in before.items()} == {
        "prefill": 2,
        "decode": 0,
    }


def test_images_that_decode_has_seen_still_reach_prefill(servers, salt):
    texts = {
        text_of(ask_both(servers, about(*seeds), cache_salt=salt)) for seeds in ([1, 2], [2, 1])
    }
    assert len(texts) == 2


def test_stream_about_an_image_migrates(servers):
    fleet, plain = servers
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 100}
    fleet.relay.cut_after(3)
    with fleet.counting(pulls=2, replayed=1):
        chunks = fleet.chat(about(3), ignore_eos=True, **options)
    assert_same(joined(chunks), joined(plain.chat(about(3), ignore_eos=True, **options)))


def test_image_that_a_request_only_names_is_found_on_the_worker_that_has_it(servers, salt):
    fleet, _ = servers
    named = about(4)
    named[0]["content"][0]["uuid"] = salt
    expected = text_of(fleet.chat(named))
    fleet.add_worker("decode-2", fleet.model, vllm_flags=FLAGS)
    fleet.wait_for("decode-2")
    named[0]["content"][0]["image_url"] = None
    source = FleetSource(fleet.url, 0, None, None, None, None)
    change_role(source, "decode", "prefill")
    assert text_of(fleet.chat(named)) == expected
    change_role(source, "decode", "decode")
    named[0]["content"][0]["uuid"] = "unknown"
    with pytest.raises(openai.BadRequestError, match="Cache miss"):
        fleet.chat(named)


def test_decode_worker_takes_no_image_embeddings_that_nobody_allowed(servers):
    part = {"type": "image_embeds", "image_embeds": "AAAA"}
    body = {"messages": [{"role": "user", "content": [part]}]}
    response = servers[0].http.post("/v1/chat/completions", json=body)
    assert (response.status_code, "--enable-mm-embeds" in response.text) == (400, True)


def test_media_is_never_unpickled(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    pickled = msgspec.msgpack.Ext(serial_utils.CUSTOM_TYPE_PICKLE, b"}.")  # An empty dict.
    frame = msgspec.msgpack.encode([pickled, {"offset": 0, "length": 1}])
    with pytest.raises(ValueError, match="only tensors and numbers"):
        media.unpack([MediaItem(modality="image", frames=[frame])])
