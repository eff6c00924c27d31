"""Converts between vLLM's types and the messages by which prefill samples the first token."""

from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.v1.worker_pb2 import FirstTokenSampling, PrefillRequest
from kvrelay_worker.frontend.migration.choice import Ending

_FIELDS = [field.name for field in FirstTokenSampling.DESCRIPTOR.fields]


def sampling_fields(params: SamplingParams) -> dict[str, Any] | None:
    """On the decode worker: the fields of a FirstTokenSampling, if prefill can be given them."""
    # `min_tokens` bars the tokens that end a text, and prefill's own list of those may differ.
    return None if params.min_tokens else {name: getattr(params, name) for name in _FIELDS}


def ending(token_id: int, checked: SamplingParams) -> Ending | None:
    """On the decode worker: how the token ends the answer, or None if it does not.

    `checked` has this worker's generation config.
    """
    if token_id == checked.eos_token_id:
        return Ending("stop")
    return Ending("stop", token_id) if token_id in (checked.stop_token_ids or ()) else None


def sampling_params(request: PrefillRequest) -> SamplingParams:
    """On the prefill worker: how to sample. A token that no one asked for is dropped later."""
    if not request.HasField("sampling"):
        return _one_token(temperature=0)
    fields = {name: getattr(request.sampling, name) for name in _FIELDS}
    for name, kind in ("logit_bias", dict), ("allowed_token_ids", list), ("stop_token_ids", list):
        fields[name] = kind(fields[name]) or None
    return _one_token(**fields)


def from_output(output: RequestOutput) -> int | None:
    """On the prefill worker: the token that it sampled, if any."""
    (choice,) = output.outputs
    return next(iter(choice.token_ids), None)


def _one_token(**fields: Any) -> SamplingParams:
    return SamplingParams(max_tokens=1, detokenize=False, skip_clone=True, **fields)
