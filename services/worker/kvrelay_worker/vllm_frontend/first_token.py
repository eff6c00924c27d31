"""Between vLLM's types and the messages by which prefill samples a stream's first token."""

from typing import Any

from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.v1.worker_pb2 import FirstToken, FirstTokenSampling, PrefillRequest

_FIELDS = [field.name for field in FirstTokenSampling.DESCRIPTOR.fields]


def sampling_fields(params: SamplingParams) -> dict[str, Any]:
    """On the decode worker: the fields of a FirstTokenSampling."""
    fields = {name: getattr(params, name) for name in _FIELDS}
    return fields | {"min_tokens": min(1, params.min_tokens)}


def sampling_params(request: PrefillRequest) -> SamplingParams:
    """On the prefill worker. If no token is asked for, one is sampled anyway, and dropped."""
    if not request.HasField("sampling"):
        return SamplingParams(max_tokens=1, detokenize=False, temperature=0)
    fields = {name: getattr(request.sampling, name) for name in _FIELDS}
    for name, kind in ("logit_bias", dict), ("allowed_token_ids", list), ("stop_token_ids", list):
        fields[name] = kind(fields[name]) or None
    return SamplingParams(max_tokens=1, detokenize=False, **fields)


def from_output(output: RequestOutput) -> FirstToken | None:
    (choice,) = output.outputs
    if not choice.token_ids:
        return None
    stops, is_stop_token = choice.finish_reason == "stop", choice.stop_reason is not None
    return FirstToken(token_id=choice.token_ids[0], stops=stops, is_stop_token=is_stop_token)
