"""Loaded into a rank by --worker-extension-cls, it logs each run of the random Idefics' encoder."""

from vllm.model_executor.models.idefics3 import Idefics3ForConditionalGeneration as Model

_embed = Model.embed_multimodal


class Loaded:
    """vLLM wants a class. The import is what matters."""


def _logged(self, **inputs):
    print("the encoder ran", flush=True)
    return _embed(self, **inputs)


Model.embed_multimodal = _logged
