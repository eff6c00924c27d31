"""Settings that would need more than a copy of blocks are refused by name. No engine starts."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, ParallelConfig
from vllm.v1 import kv_cache_interface as specs

from kvrelay.errors import SetupError
from kvrelay_worker.vllm_frontend.launch import parse_flags
from kvrelay_worker.vllm_model import check_supported

PAGE = {"block_size": 16, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
FULL = specs.FullAttentionSpec(**PAGE)


def check(spec=FULL, **settings):
    config = SimpleNamespace(
        parallel_config=ParallelConfig(),
        cache_config=CacheConfig(),
        model_config=SimpleNamespace(
            runner_type="generate", is_deepseek_mla=False, hf_config=None, enable_sleep_mode=False
        ),
        speculative_config=None,
        additional_config={},
        kv_transfer_config=SimpleNamespace(kv_role="kv_consumer"),
    )
    for path, value in settings.items():
        section, _, name = path.rpartition("__")
        setattr(getattr(config, f"{section}_config") if section else config, name, value)
    groups = [specs.KVCacheGroupSpec(["layer"], spec)]
    check_supported(config, SimpleNamespace(kv_cache_groups=groups))


def speculating(method):
    return {"speculative_config": SimpleNamespace(method=method)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"parallel__prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"model__enable_sleep_mode": True}, "--enable-sleep-mode"),
        ({"model__runner_type": "pooling"}, "generate text"),
        ({"additional_config": {"enable_kv_nz": True}}, "enable_kv_nz"),
        (speculating("custom_class"), "the method custom_class"),
        ({"spec": specs.CrossAttentionSpec(**PAGE)}, "CrossAttentionSpec"),
        ({"spec": specs.FullAttentionSpec(**PAGE, non_causal=True)}, "non-causal"),
    ],
)
def test_setting_is_refused_by_name(settings, cause):
    check()
    with pytest.raises(SetupError, match=cause):
        check(**settings)


def test_request_ids_that_may_repeat_are_refused(monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "1")
    with pytest.raises(SetupError, match="unset VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"):
        parse_flags("model", [])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ssl-certf", "c.pem"], "--ssl-certfile can take no effect"),
        (["--enable-elastic"], "--enable-elastic-ep is not supported"),
        (["--shutdown-time", "5"], "give vLLM's --shutdown-timeout by its whole name"),
        (["--dtype", "float32", "stray"], "stray belongs to no flag"),
    ],
)
def test_server_flag_is_refused_under_any_spelling(flags, cause):
    with pytest.raises(SetupError, match=cause):
        parse_flags("model", flags)
