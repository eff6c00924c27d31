"""The keywords that `Client` takes. They are listed, since vLLM ignores those it does not know."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from kvrelay.v1 import gateway_pb2 as pb

# The fields of vLLM's requests that gateway.proto lacks, and that travel in `extra_json`.
_SHARED_FIELDS = {
    *("add_special_tokens", "allowed_token_ids", "bad_words", "ec_transfer_params"),
    *("include_stop_str_in_output", "length_penalty", "logit_bias", "logprob_token_ids"),
    *("priority", "repetition_detection", "request_id", "response_format", "return_token_ids"),
    *("return_tokens_as_token_ids", "session_id", "skip_special_tokens"),
    *("spaces_between_special_tokens", "stream", "stream_interval", "stream_options"),
    *("structured_outputs", "thinking_token_budget", "truncate_prompt_tokens", "truncation_side"),
    *("use_beam_search", "user", "vllm_xargs", "watermarking"),
}
GENERATE_FIELDS = _SHARED_FIELDS | {"prompt_embeds", "suffix"}
CHAT_FIELDS = _SHARED_FIELDS | {
    *("add_generation_prompt", "chat_template", "chat_template_kwargs", "continue_final_message"),
    *("documents", "echo", "include_reasoning", "max_completion_tokens", "media_io_kwargs"),
    *("mm_processor_kwargs", "parallel_tool_calls", "reasoning_effort", "top_logprobs"),
}

_NOT_IN_THE_ANSWER = "a gRPC answer has no field for it, so use the HTTP API"
_ONLY_FOR_RENDERING = "only the HTTP API's /render routes read it"
# vLLM's other fields, each with the reason why it would do nothing, and the cure.
WITHOUT_EFFECT = {
    "kv_transfer_params": "the fleet arranges every handoff itself, so leave it out",
    "mm_payload": _ONLY_FOR_RENDERING,
    "prompt_logprobs": "a gRPC answer has them only from generate(echo=True, logprobs=N)",
    "return_mm_kwargs": _ONLY_FOR_RENDERING,
    "return_prompt_text": _NOT_IN_THE_ANSWER,
    "return_token_offsets": _ONLY_FOR_RENDERING,
    "return_weight_versions": _NOT_IN_THE_ANSWER,
    "routed_experts_prompt_start": _NOT_IN_THE_ANSWER,
}

_OWN = {"timeout", "extra_body", *pb.Sampling.DESCRIPTOR.fields_by_name}
KEYWORDS = {
    "generate": {*_OWN, *pb.GenerateRequest.DESCRIPTOR.fields_by_name, *GENERATE_FIELDS},
    "chat": {*_OWN, *pb.ChatRequest.DESCRIPTOR.fields_by_name, *CHAT_FIELDS},
}
# With those of OpenAI's own answers, which programs append to a chat as they are.
MESSAGE_KEYS = {
    *pb.ChatMessage.DESCRIPTOR.fields_by_name,
    *("annotations", "audio", "function_call", "reasoning_content", "refusal", "task", "tools"),
}


def check_options(method: str, options: Mapping[str, object], streams: bool) -> None:
    """Raises TypeError for a keyword of "generate" or "chat" that would do nothing."""
    for name, value in options.items():
        if name in WITHOUT_EFFECT:
            if value is not None and value is not False:
                raise TypeError(f"`{name}` would do nothing: {WITHOUT_EFFECT[name]}.")
        elif name not in KEYWORDS[method]:
            raise TypeError(f"{method}() has no option `{name}`. {_cure(method, name)}")
    if options.get("stream_interval") and not streams:
        raise TypeError(f"`stream_interval` would do nothing: call {method}_stream().")
    if options.get("json_schema") is not None and options.get("regex") is not None:
        raise TypeError("Give either `json_schema` or `regex`, since only one would count.")


def check_message_keys(keys: Iterable[str]) -> None:
    for key in keys:
        if key not in MESSAGE_KEYS:
            raise TypeError(
                f"A message has no key `{key}`. {_close_spelling(key, MESSAGE_KEYS)}"
                'To send messages unchecked, call chat([], extra_body={"messages": ...}).'
            )


def _cure(method: str, name: str) -> str:
    for other, keywords in KEYWORDS.items():
        if name in keywords:
            return f"Only {other}() has it."
    return (
        f"{_close_spelling(name, KEYWORDS[method])}"
        f'To send a field that your vLLM knows, give extra_body={{"{name}": ...}}.'
    )


def _close_spelling(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean `{close[0]}`? " if close else ""
