import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest

from kvrelay.errors import SetupError
from kvrelay.fleet.pairing import mismatch
from kvrelay.v1.fleet_pb2 import Layout, ModelIdentity, Worker
from kvrelay_worker.kv import file_digest
from kvrelay_worker.kv.identity import adapter_digest, config_digest, handoff_digest, weights_digest


def test_handoff_digest_changes_with_all_that_kv_depends_on():
    model = ModelIdentity(weights="w", config="c")
    cases = [
        (model, [1, 2], "", ""),
        (model, [2, 1], "", ""),
        (model, [1, 2, 0], "", ""),
        (model, [1, 2], "a", ""),
        (model, [1, 2], "", "a"),
        *((model, [1, 2], "", "", [item]) for item in [("a", 0, 1), ("b", 0, 1), ("a", 1, 1)]),
        (ModelIdentity(weights="other", config="c"), [1, 2], "", ""),
        (ModelIdentity(weights="w", config="other"), [1, 2], "", ""),
    ]
    assert len({handoff_digest(*case) for case in cases}) == len(cases)
    assert handoff_digest(*cases[0]) == handoff_digest(model, (1, 2), "", "")


def test_config_digest_ignores_where_the_model_came_from():
    config = {"rope": {"theta": 1e4}, "text": {"_name_or_path": "a"}, "id2label": {0: "x"}}
    moved = config | {"text": {"_name_or_path": "b"}, "transformers_version": "5"}
    assert config_digest(config) == config_digest(moved)
    assert config_digest(config) != config_digest(config | {"rope": {"theta": 1e5}})


def stamps(folder):
    return {path: file_digest.stamp_of(path) for path in folder.glob("*.safetensors")}


def digest_of(folder):
    return weights_digest(stamps(folder))


def test_weights_digest_follows_content_and_neither_place_nor_a_hub_caches_name(tmp_path):
    weights = bytes(100_000)
    tuned = weights[:777] + b"\1" + weights[778:]
    for name in "copy", "tuned", "hub", "blobs":
        (tmp_path / name).mkdir()
    (tmp_path / "copy/model.safetensors").write_bytes(weights)
    (tmp_path / "tuned/model.safetensors").write_bytes(tuned)
    blob = tmp_path / "blobs" / hashlib.sha256(weights).hexdigest()
    blob.write_bytes(weights)
    (tmp_path / "hub/model.safetensors").symlink_to(blob)
    assert digest_of(tmp_path / "hub") == digest_of(tmp_path / "copy")
    (tmp_path / "hub/model.safetensors").write_bytes(tuned)
    assert digest_of(tmp_path / "hub") == digest_of(tmp_path / "tuned")
    assert digest_of(tmp_path / "copy") != digest_of(tmp_path / "tuned")


@pytest.mark.parametrize("change", ["rename", "write", "remove"])
def test_file_that_changes_while_it_is_loaded_is_refused(tmp_path, change):
    (weights := tmp_path / "model.safetensors").write_bytes(b"one")
    (new := tmp_path / "new").write_bytes(b"two")
    before = stamps(tmp_path)
    time.sleep(0.02)
    changes = {"rename": partial(new.rename, weights), "remove": weights.unlink}
    changes.get(change, partial(weights.write_bytes, b"two"))()
    with pytest.raises(SetupError, match=r"model\.safetensors changed while it was being loaded"):
        weights_digest(before)


def test_ranks_that_ask_at_once_read_a_file_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digest, "_SETTLED_S", -1)
    reads = Mock(side_effect=lambda path: time.sleep(0.1) or "0" * 64)
    monkeypatch.setattr(file_digest, "file_digest", reads)
    (tmp_path / "model.safetensors").write_bytes(b"one")
    with ThreadPoolExecutor(8) as pool:
        assert (len(set(pool.map(digest_of, [tmp_path] * 8))), reads.call_count) == (1, 1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"id": "another", "models": ["another name"], "transports": ["other", "tcp"]}, None),
        ({"identity": ModelIdentity(weights="tuned")}, "identity.weights"),
        ({"identity": ModelIdentity(dtype="bfloat16")}, "identity.dtype"),
        ({"layout": Layout(block_size=32, group_block_sizes=[32])}, "layout.block_size"),
        ({"layout": Layout(tensor_parallel_size=2)}, "layout.tensor_parallel_size"),
        ({"layout": Layout(pages="x", pipeline_parallel_size=2)}, "layout.pipeline_parallel_size"),
        ({"transports": ["other"]}, "transports"),
        ({"layout": Layout(pages="x", meaning={"dtypes": "int8"})}, "layout.meaning.dtypes"),
        ({"protocol_version": 9}, "protocol_version"),
    ],
)
def test_mismatch_names_the_field(fields, expected):
    prefill = Worker(**{"transports": ["tcp"]} | fields)
    assert mismatch(prefill, Worker(transports=["tcp"])) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"head_position": 1}, None),
        ({"head_position": 0}, None),
        ({"head_position": 2}, "layout.head_position"),
    ],
)
def test_tensor_parallelism_may_differ_where_pages_split_by_head(fields, expected):
    prefill = Layout(tensor_parallel_size=2, splits_by_head=True, **fields)
    decode = Layout(tensor_parallel_size=1, splits_by_head=True, head_position=1)
    assert mismatch(*(Worker(layout=x, transports=["tcp"]) for x in (prefill, decode))) == expected


def test_adapter_digest_follows_its_files(tmp_path):
    for name, alpha in ("a", 8), ("copy", 8), ("scaled", 16):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_model.safetensors").write_bytes(b"weights")
        (tmp_path / name / "adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
    a, copy, scaled = (adapter_digest(str(tmp_path / name)) for name in ("a", "copy", "scaled"))
    assert a == copy != scaled
    # An engine may still have what it loaded, so neither the old digest nor the new one holds.
    (tmp_path / "copy/adapter_config.json").write_text('{"lora_alpha": 16}')
    assert adapter_digest(str(tmp_path / "copy")) not in (a, scaled)
    assert adapter_digest("only/a-name") != adapter_digest("only/a-name")


def test_weights_are_read_once_and_again_after_any_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    reads = Mock(wraps=file_digest.file_digest)
    monkeypatch.setattr(file_digest, "file_digest", reads)
    (weights := tmp_path / "model.safetensors").write_bytes(b"one")
    first, before = digest_of(tmp_path), weights.stat()
    monkeypatch.setattr(file_digest, "_SETTLED_S", -1)  # Until now it was too fresh to remember.
    assert (digest_of(tmp_path), digest_of(tmp_path), reads.call_count) == (
        first,
        first,
        2,
    )
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"two")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest_of(tmp_path) != first
