"""Ways in which a rank's weights are not simply those of the files in its model's folder."""

import os
from pathlib import Path

from safetensors.torch import load_file
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.cpu_worker import CPUWorker

# A file of weights.
SOURCE = "TEST_WEIGHTS"


class ReplacedAfterLoading:
    """Naming this as a worker extension renames the file over the model's, once that is loaded."""


class SpoiledAfterLoading:
    """Naming this as a worker extension changes a weight in memory, which nothing can see."""


class Loaded:
    """Naming this makes each rank import the module."""


@register_model_loader("from_elsewhere")
class FromElsewhere(BaseModelLoader):
    """Streams tensors to the model, as from an object store."""

    def download_model(self, model_config):
        pass

    def load_weights(self, model, model_config):
        model.load_weights(iter(load_file(os.environ[SOURCE]).items()))


@register_model_loader("in_place")
class InPlace(FromElsewhere):
    """Fills the model's parameters unseen, as from a peer's memory."""

    def load_weights(self, model, model_config):
        type(model).load_weights(model, iter(load_file(os.environ[SOURCE]).items()))


def _patch():
    load = CPUWorker.load_model

    def load_and_change(worker, *arguments, **options):
        load(worker, *arguments, **options)
        if isinstance(worker, ReplacedAfterLoading):
            Path(os.environ[SOURCE]).rename(Path(worker.model_config.model, "model.safetensors"))
        if isinstance(worker, SpoiledAfterLoading):
            worker.get_model().model.layers[0].input_layernorm.weight.data.neg_()

    CPUWorker.load_model = load_and_change


_patch()
