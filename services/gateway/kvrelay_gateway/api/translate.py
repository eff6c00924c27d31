"""Translates between gateway.proto's messages and the JSON of vLLM's HTTP API."""

import math
import re
from http import HTTPStatus
from typing import Any

import msgspec

from kvrelay.serving_api.chat_messages import message_json
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay_gateway.errors import ApiError

Json = dict[str, Any]

_EMPTY_OBJECT = re.compile(r"\s*\{\s*\}\s*")
_ABSENT = msgspec.Raw()
_OWN_KEYS = [
    *pb.Sampling.DESCRIPTOR.fields_by_name,
    *("model", "cache_salt", "stream", "stream_options", "structured_outputs"),
    *("prompt", "echo", "messages", "top_logprobs", "tools", "tool_choice"),
]
# Checks a client's JSON object and finds the keys that a message can also set. It builds no value,
# as that could take many times the text's size.
_read_own_keys = msgspec.json.Decoder(
    msgspec.defstruct("OwnKeys", [(key, msgspec.Raw, _ABSENT) for key in _OWN_KEYS])
).decode


def generate_body(request: pb.GenerateRequest, stream: bool) -> bytes:
    """The JSON body of the /v1/completions request that means the same. Raises ApiError."""
    if bool(request.prompts) == bool(request.prompt_token_ids):
        raise ApiError(HTTPStatus.BAD_REQUEST, "Set either `prompts` or `prompt_token_ids`.")
    body = _sampling(request.sampling)
    body["prompt"] = list(request.prompts) or [list(p.ids) for p in request.prompt_token_ids]
    if request.echo:
        body["echo"] = True
    return _encode(body, request, stream)


def chat_body(request: pb.ChatRequest, stream: bool) -> bytes:
    """The JSON body of the /v1/chat/completions request that means the same. Raises ApiError."""
    body = _sampling(request.sampling)
    if "logprobs" in body:
        body["top_logprobs"] = body["logprobs"]
        body["logprobs"] = True
    body["messages"] = [message_json(message) for message in request.messages]
    if request.tools:
        body["tools"] = [_tool_json(tool) for tool in request.tools]
    if request.tool_choice in ("auto", "none", "required"):
        body["tool_choice"] = request.tool_choice
    elif request.tool_choice:
        body["tool_choice"] = {"type": "function", "function": {"name": request.tool_choice}}
    return _encode(body, request, stream)


def _object(text: str, field: str) -> msgspec.Raw:
    """Checks that a field's text is a JSON object, and wraps it to be encoded as it is."""
    encoded = text.encode()
    _own_keys(encoded, field)
    return msgspec.Raw(encoded)


def _own_keys(text: bytes, field: str) -> set[str]:
    """Those of _OWN_KEYS that a JSON object sets. Raises ApiError if the text is no object."""
    try:
        return {key for key, raw in msgspec.structs.asdict(_read_own_keys(text)).items() if raw}
    except (ValueError, RecursionError) as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, f"`{field}` is not a JSON object: {error}") from None


def _sampling(sampling: pb.Sampling) -> Json:
    body: Json = {f.name: list(v) if f.is_repeated else v for f, v in sampling.ListFields()}
    for name, value in body.items():
        if isinstance(value, float) and not math.isfinite(value):  # JSON would make it null.
            raise ApiError(HTTPStatus.BAD_REQUEST, f"`{name}` must be a finite number.")
    if "json_schema" in body:
        body["structured_outputs"] = {"json": _object(body.pop("json_schema"), "json_schema")}
    if "regex" in body:
        body["structured_outputs"] = {"regex": body.pop("regex")}
    return body


def _encode(body: Json, request: pb.GenerateRequest | pb.ChatRequest, stream: bool) -> bytes:
    """Adds the fields that all requests have, and encodes the body along with `extra_json`."""
    body |= _present(model=request.model, cache_salt=request.cache_salt)
    body["stream"] = stream
    extra = b"" if _is_empty(request.extra_json) else request.extra_json.encode()
    keys = _own_keys(extra, "extra_json") if extra else set()
    if "stream" in keys:
        cure = "The call decides that: in Python, generate_stream and chat_stream stream."
        raise ApiError(HTTPStatus.BAD_REQUEST, f"`extra_json` may not set `stream`. {cure}")
    if "messages" in keys and body.get("messages") == []:  # A ChatMessage holds only text.
        del body["messages"]
    if repeated := sorted(body.keys() & keys):
        raise ApiError(HTTPStatus.BAD_REQUEST, f"`extra_json` may not set `{repeated[0]}`.")
    if stream and "stream_options" not in keys:
        body["stream_options"] = {"include_usage": True}
    own = msgspec.json.encode(body)
    if not extra:
        return own
    # Joins the two objects as text: ours without its "}", and the client's without its "{".
    return b",".join([memoryview(own)[:-1], memoryview(extra)[extra.index(b"{") + 1 :]])


def _is_empty(text: str) -> bool:
    return not text or bool(_EMPTY_OBJECT.fullmatch(text))


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _tool_json(tool: pb.Tool) -> Json:
    text = tool.parameters_json
    parameters = None if _is_empty(text) else _object(text, "parameters_json")
    function = {"name": tool.name} | _present(
        description=tool.description, parameters=parameters, strict=tool.strict
    )
    return {"type": "function", "function": function}


def generate_response(response: Json) -> pb.GenerateResponse:
    choices = [
        pb.GenerateChoice(
            text=choice["text"], logprobs=_text_logprobs(choice.get("logprobs")), **_choice(choice)
        )
        for choice in response["choices"]
    ]
    return pb.GenerateResponse(choices=choices, **_envelope(response))


def chat_response(response: Json) -> pb.ChatResponse:
    choices = [
        pb.ChatChoice(
            message=_message(choice.get("message") or choice.get("delta") or {}),
            logprobs=_chat_logprobs(choice.get("logprobs")),
            **_choice(choice),
        )
        for choice in response["choices"]
    ]
    return pb.ChatResponse(choices=choices, **_envelope(response))


def generate_chunk(event: Json) -> pb.GenerateStreamResponse:
    return pb.GenerateStreamResponse(chunk=generate_response(event))


def chat_chunk(event: Json) -> pb.ChatStreamResponse:
    return pb.ChatStreamResponse(chunk=chat_response(event))


def models_response(response: Json) -> pb.ListModelsResponse:
    models = [pb.Model(id=m["id"], max_model_len=m.get("max_model_len")) for m in response["data"]]
    return pb.ListModelsResponse(models=models)


def _envelope(response: Json) -> Json:
    fields = {"id": response["id"], "model": response["model"]}
    if usage := response.get("usage"):
        fields["usage"] = pb.Usage(
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage.get("completion_tokens"),
            total_tokens=usage["total_tokens"],
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        )
    return fields


def _choice(choice: Json) -> Json:
    return {name: choice.get(name) for name in ("index", "finish_reason", "token_ids")}


def _message(message: Json) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(
            index=call.get("index", position),
            id=call.get("id"),
            name=(call.get("function") or {}).get("name") or "",
            arguments=(call.get("function") or {}).get("arguments") or "",
        )
        for position, call in enumerate(message.get("tool_calls") or ())
    ]
    return pb.ChatMessage(
        role=message.get("role") or "",
        content=message.get("content") or "",
        reasoning=message.get("reasoning") or "",
        tool_calls=calls,
    )


def _text_logprobs(logprobs: Json | None) -> list[pb.TokenLogprob]:
    if not logprobs:
        return []
    rows = zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    )
    return [
        pb.TokenLogprob(
            token=token,
            logprob=logprob,
            alternatives=[pb.Alternative(token=t, logprob=p) for t, p in (top or {}).items()],
        )
        for token, logprob, top in rows
    ]


def _chat_logprobs(logprobs: Json | None) -> list[pb.TokenLogprob]:
    return [
        pb.TokenLogprob(
            token=entry["token"],
            logprob=entry["logprob"],
            alternatives=[
                pb.Alternative(token=top["token"], logprob=top["logprob"])
                for top in entry.get("top_logprobs") or ()
            ],
        )
        for entry in (logprobs or {}).get("content") or ()
    ]
