"""A GPU that holds nothing and computes nothing, on which vLLM 0.36 can lay out any model's cache.

vLLM's own code reads the flags, builds the model's layers, picks their attention backends and plans
the cache. Every tensor is on torch's meta device, so it has a shape and strides but no memory.
Call `install` before anything else imports vLLM.
"""

import copy
import importlib.abc
import importlib.machinery
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed._symmetric_memory
import transformers
import xgrammar  # noqa: F401  Before the stand-in libraries, which it would take for real ones.

# Compiled kernels, and the libraries that bring more of them.
_KERNELS = ("vllm._C", "vllm._moe_C", "vllm._flash", "vllm._deepselect", "vllm.cumem_allocator")
_KERNELS += ("vllm.vllm_flash_attn._", "vllm.third_party.deep_gemm", "flashinfer", "deep_gemm")
_KERNELS += ("cutlass", "cuda", "quack", "tilelang", "deep_ep", "tokenspeed_mla", "torchvision")
_KERNELS += ("vllm.distributed.device_communicators.cuda_wrapper",)
_MEMORY_BYTES = 1 << 40


class _Anything(MagicMock):
    """What a kernel or its library returns. vLLM compares some such things with numbers."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__lt__ = self.__le__ = self.__gt__ = self.__ge__ = lambda *_: False


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith(_KERNELS):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Anything(__name__=spec.name, __version__="99.0", __file__="", __path__=[])

    def exec_module(self, module):
        pass


class _OnMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            is_gpu = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        if function is torch.device:
            return function(*args, **kwargs or {})
        kwargs = {name: moved(value) for name, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        kwargs.pop("pin_memory", None)
        return function(*map(moved, args), **kwargs)


def install():
    """The GPU is a B200, which has kernels for the most models."""
    sys.meta_path.insert(0, _Kernels())
    for library in "_C", "_moe_C", "_C_cache_ops", "_flashkda_C", "deep_select":
        setattr(torch.ops, library, _Anything())
    torch.ops.deep_select.get_alignment_requirement.return_value = 1, 1
    sys.modules["nixl_ep"] = None
    torch.distributed._symmetric_memory.empty = torch.empty
    torch.distributed._symmetric_memory.rendezvous = _Anything()
    torch.library.register_fake = MagicMock()
    about = SimpleNamespace(
        name="B200", major=10, minor=0, total_memory=180 << 30, multi_processor_count=148
    )
    about.is_integrated = False
    torch.cuda.get_device_properties = lambda *_: about
    torch.cuda.get_device_capability = lambda *_: (about.major, about.minor)
    torch.cuda.get_device_name = lambda *_: about.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = MagicMock()
    torch.cuda.Stream = torch.cuda.Event = torch.Stream = torch.Event = MagicMock

    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: (
        "vllm.platforms.cuda.NonNvmlCudaPlatform"
    )
    type(platforms.current_platform).device_count = classmethod(lambda cls: 64)

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    # vLLM reads this family from Mistral's own file, into a class that has no name.
    fields = {"model_type": "mistral_large_4", "q_lora_rank": None, "topk_method": None}
    named = type("Config", (transformers.PreTrainedConfig,), fields)
    transformers.AutoConfig.register(named.model_type, named)


def lay_out(config, cuts_blocks=True):
    """The first rank's KV tensors by layer, and vLLM's KVCacheConfig.

    A GPU's kernel may keep a block as several rows, unless `cuts_blocks` is off.
    """
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker import workspace

    workspace._manager = _Anything()
    _join_groups(config.parallel_config)
    with set_current_vllm_config(config), torch.device("meta"), _OnMeta():
        with set_default_torch_dtype(config.model_config.dtype):
            _build_layers(config)
        current_platform.update_block_size_for_backend(config)
        executor = _Executor(config, cuts_blocks)
        EngineCore._initialize_kv_caches(MagicMock(model_executor=executor), config)
    return executor.tensors, executor.cache_config


def _join_groups(parallel):
    from vllm.distributed import parallel_state

    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"TP": tensor, "ETP": tensor, "DP": data, "DCP": parallel.decode_context_parallel_size}
    sizes |= dict.fromkeys(["EP", "EPLB", "WORLD"], tensor * data) | {"PP": 1, "PCP": 1}
    for name, size in sizes.items():
        group = MagicMock(world_size=size, rank_in_group=0, rank=0, local_rank=0)
        group.is_first_rank = group.is_last_rank = True
        group.device_group.size.return_value, group.device_group.rank.return_value = size, 0
        setattr(parallel_state, f"_{name}", group)


def _build_layers(config):
    from vllm.model_executor.model_loader.utils import initialize_model

    initialize_model(config)
    layers = config.compilation_config.static_forward_context
    own = set(layers)
    if (speculation := config.speculative_config) and speculation.draft_model_config:
        drafters = copy.copy(config)
        drafters.cache_config = copy.copy(config.cache_config)
        drafters.cache_config.cache_dtype = (
            speculation.kv_cache_dtype or config.cache_config.cache_dtype
        )
        initialize_model(drafters, model_config=speculation.draft_model_config)
    for name in layers.keys() - own:
        layers[name].is_draft_layer = True


class _Executor:
    """What vLLM's engine asks of its ranks while it plans the cache."""

    def __init__(self, config, cuts_blocks):
        self._cuts_blocks = cuts_blocks
        self.vllm_config = config
        self.compile_or_warm_up_model = list
        # Each stage is described as if it held every layer.
        self._stages = config.parallel_config.pipeline_parallel_size

    def __getattr__(self, name):
        from vllm.v1.worker.worker_base import WorkerBase

        return getattr(WorkerBase, name).__get__(self)

    def get_supported_kv_cache_layouts(self):
        return [self.__getattr__("get_supported_kv_cache_layouts")()]

    def get_kv_cache_layer_configs(self):
        from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

        return [get_kv_cache_layer_configs(self.vllm_config)] * self._stages

    def disable_extensible_kv_cache(self, reason):
        self.vllm_config.cache_config.enable_extensible_kv_cache = False

    def extensible_kv_cache_unsupported_reason(self, layers):
        return "there is no memory to extend"

    def determine_available_memory(self):
        return [_MEMORY_BYTES] * self._stages

    def initialize_from_config(self, cache_configs):
        from vllm.v1.worker.gpu import attn_utils

        self.cache_config, config, meta = cache_configs[0], self.vllm_config, torch.device("meta")
        attn_utils.AttentionGroup.create_metadata_builders = lambda *_, **__: None
        attn_utils.get_attn_cg_support = MagicMock()
        *_, kernel_block_sizes = attn_utils.init_attn_backend(self.cache_config, config, meta)
        if not self._cuts_blocks:
            kernel_block_sizes = [group.block_size for group in self.cache_config.kv_cache_groups]
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = attn_utils.allocate_kv_cache(
            self.cache_config, meta, layout, kernel_block_sizes
        )
        for name, target in attn_utils.get_shared_kv_cache_layers(config).items():
            self.tensors[name] = self.tensors[target]
