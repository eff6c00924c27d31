"""Puts published recipes through kvrelay's checks of settings, cache kinds and pairing.

`python -m tests.support.recipes gpu`, with vLLM 0.36 on the path, prints a line of JSON for each
recipe. Numbers after that pick recipes by their place in the file.
"""

import copy
import json
import multiprocessing
import os
import re
import shlex
import sys
import tempfile
import tomllib
import traceback
from pathlib import Path

from tests.doubles import weightless_gpu

FOLDER = Path(__file__).parents[1] / "recipes"
MODELS = tomllib.loads((FOLDER / "models.toml").read_text())
_HEADS = {
    "eagle3": {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"},
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [1]},
    },
}


def read(hardware):
    return tomllib.loads((FOLDER / f"{hardware}.toml").read_text())["recipe"]


def _save(folder, fields):
    folder.mkdir(exist_ok=True)
    fields = copy.deepcopy(fields)
    fields.pop("quantization_config", None)
    fields.get("text_config", fields).update(fields.pop("filler", {}))
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


def _head_for(model, method):
    """A one-layer drafter of the model's width, since no drafter's configuration is at hand."""
    text = model.get("text_config", model)
    shared = {name: text[name] for name in ("hidden_size", "vocab_size", "max_position_embeddings")}
    shape = {"num_hidden_layers": 1, "num_attention_heads": 64, "num_key_value_heads": 8}
    return shared | shape | {"head_dim": 128} | _HEADS[method]


def _without_files(args, model, folder):
    """Leaves out what needs weights, a tokenizer or a kernel, none of which shapes the cache."""
    args.skip_tokenizer_init = args.language_model_only = args.enforce_eager = True
    args.load_format, args.tokenizer_mode, args.config_format = "dummy", "auto", "hf"
    args.quantization = args.revision = args.tokenizer_revision = None
    args.model_loader_extra_config, args.reasoning_parser, args.reasoning_config = {}, "", None
    args.engram_config = None  # No configuration at hand has the tables that it places.
    args.seed = 0  # It stands for the weights.
    args.moe_backend = args.kernel_config.moe_backend = "auto"
    if (speculation := args.speculative_config or {}).get("model"):
        head = _head_for(model, speculation["method"])
        speculation.update(model=_save(folder / "head", head), revision=None)


def _as_on_an_npu(args, model):
    """vllm-ascend's block sizes, its one sparse backend, and the name of its cache connector."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    registry = KVConnectorFactory._registry
    registry["AscendStoreConnector"] = registry["OffloadingConnector"]
    if model["model_type"] == "deepseek_v4":  # It counts states there, of four tokens each.
        args.block_size = 4 * (args.block_size or 32)
    else:
        args.block_size = 128
    if model["model_type"] == "deepseek_v32":  # On a GPU, the heads of a rank would decide this.
        args.attention_backend = "FLASHINFER_MLA_SPARSE"


def _filled_in(text):
    """Gives a value to each address, port and interface that a recipe leaves to its user."""
    text = re.sub(r"\$\w+_NODE_1", "127.0.0.1", text)
    text = re.sub(r"\$\w+_PORT", "13345", text)
    return text.replace("$IFACE_NAME", "lo")


def _start(recipe, role, folder):
    """The worker that this role's flags would register. It spoils the process."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    from kvrelay.serving_api import vllm_flags
    from kvrelay.v1.fleet_pb2 import Worker
    from kvrelay_worker.rank.description import RankInfo, combine_ranks
    from kvrelay_worker.settings import ConnectorSettings
    from kvrelay_worker.vllm_frontend import launch
    from kvrelay_worker.vllm_model import check_supported, loaded_config_digest, model_identity
    from kvrelay_worker.vllm_rank import tensors
    from kvrelay_worker.vllm_rank.layout import describe_layout

    for name, value in recipe.get(f"{role}_env", {}).items():
        os.environ[name] = _filled_in(value)
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)  # 0.36 has only one.
    model = MODELS[recipe["model"]]
    flags = _filled_in(recipe[role])
    is_on_npu = "ascend" in recipe["source"]
    for text in recipe.get("outdated", ()):
        flags = flags.replace(text, "")
    if is_on_npu:  # No GPU has these types. Both roles lose them alike.
        flags = re.sub(r"--\S*(kv-cache-dtype|indexer_kv_dtype) int8", "", flags)
    _, flags = vllm_flags.take(shlex.split(flags), ["host", "port"])  # These are the gateway's.
    args = launch.parse_flags(_save(folder / "model", model), flags)
    _without_files(args, model, folder)
    if is_on_npu:
        _as_on_an_npu(args, model)
    launch.prepare_engine(args, role, ConnectorSettings(registry="r:1", worker_id=role))
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    # vllm-ascend's sparse kernels take its blocks of 128 whole.
    is_sparse_on_npu = is_on_npu and "index_topk" in model
    is_sparse_on_npu = is_sparse_on_npu and config.cache_config.block_size == 128
    caches, cache_config = weightless_gpu.lay_out(config, cuts_blocks=not is_sparse_on_npu)
    check_supported(config, cache_config)
    tensors.StagedDevice = lambda *_: None
    with set_current_vllm_config(config):
        cache = tensors.describe_cache(caches, config, cache_config, rank=0)
        layout, layers = describe_layout(cache, config, cache_config)
    size = config.parallel_config.tensor_parallel_size
    ranks = [RankInfo(layout, stage, {}) for stage in _stages(layers, config) for _ in range(size)]
    worker = Worker(identity=model_identity(config, loaded_config_digest(config), ["none"]))
    worker.MergeFrom(combine_ranks(ranks))
    worker.transports.append("tcp")
    return worker.SerializeToString()


def _stages(layers, config):
    """The stand-in builds every layer on one rank. This deals them out as vLLM would."""
    from vllm.distributed.utils import get_pp_indices

    count = config.parallel_config.pipeline_parallel_size
    num_layers = config.model_config.get_total_num_hidden_layers()
    stages = [range(*get_pp_indices(num_layers, stage, count)) for stage in range(count)]
    return [
        [x for x in layers if (num_layers - 1 if x.is_drafters else x.number) in stage]
        for stage in stages
    ]


def _try(*arguments):
    from pydantic import ValidationError

    from kvrelay.errors import SetupError

    try:
        return _start(*arguments)
    except SetupError as error:
        return {"refused": str(error)}
    except Exception as error:
        # vLLM asks the connector about some settings, and then refuses them itself.
        if isinstance(error, ValidationError) and "KVRelayConnector does not" in str(error):
            return {"refused": error.errors()[0]["msg"]}
        return {"not built": traceback.format_exc()}


def verdict(recipe):
    from vllm.model_executor.models import ModelRegistry

    from kvrelay.fleet.pairing import mismatch
    from kvrelay.v1.fleet_pb2 import Worker

    if MODELS[recipe["model"]].get("missing"):
        return {"not built": "its configuration is not at hand"}
    (architecture,) = MODELS[recipe["model"]].get("architectures", [None])
    if not ModelRegistry._try_load_model_cls(architecture):  # Once, and not in each process.
        return {"not built": "vLLM does not have the model"}
    workers = []
    with tempfile.TemporaryDirectory() as folder:
        for role in "prefill", "decode":
            with multiprocessing.get_context("fork").Pool(1) as process:
                result = process.apply(_try, (recipe, role, Path(folder)))
            if isinstance(result, dict):
                return result
            workers.append(Worker.FromString(result))
    return {"refused": f"they differ in {field}"} if (field := mismatch(*workers)) else {}


if __name__ == "__main__":
    weightless_gpu.install()
    import kvrelay_worker.engine.connector
    import kvrelay_worker.vllm_frontend.launch  # noqa: F401

    recipes = read(sys.argv[1])
    for number in map(int, sys.argv[2:]) if sys.argv[2:] else range(len(recipes)):
        print(json.dumps({"recipe": number} | verdict(recipes[number])), flush=True)
