"""Turns the arguments of `Client`'s methods into gateway.proto's requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from kvrelay.client_options import WITHOUT_EFFECT, check_message_keys, check_options
from kvrelay.serving_api.chat_messages import message_json
from kvrelay.v1 import gateway_pb2 as pb

Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
Message = pb.ChatMessage | Mapping[str, Any]
Options = dict[str, Any]


def generate_request(prompt: Prompt, options: Options, streams: bool) -> pb.GenerateRequest:
    check_options("generate", options, streams)
    request = pb.GenerateRequest(**_fields(pb.GenerateRequest, options, {}))
    is_single = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], int))
    prompts: Sequence[Any] = [prompt] if is_single else prompt
    for item in prompts:
        if isinstance(item, str):
            request.prompts.append(item)
        else:
            request.prompt_token_ids.add(ids=item)
    return request


def chat_request(messages: Iterable[Message], options: Options, streams: bool) -> pb.ChatRequest:
    """What is in OpenAI's form, and has no place in the proto, goes in the extra JSON."""
    check_options("chat", options, streams)
    options = dict(options)
    extra = _take_openai_options(options)
    read = [_read_message(message) for message in messages]
    if all(isinstance(message, pb.ChatMessage) for message in read):
        options["messages"] = read
    else:
        extra["messages"] = [message_json(m) if isinstance(m, pb.ChatMessage) else m for m in read]
    return pb.ChatRequest(**_fields(pb.ChatRequest, options, extra))


def _read_message(message: Message) -> Message:
    """As the proto's message, if that can hold it."""
    if isinstance(message, pb.ChatMessage):
        return message
    if not isinstance(message, Mapping):
        raise TypeError(
            'chat() takes a list of messages such as {"role": "user", "content": "Hello"}, '
            f"and one of these is a {type(message).__name__}."
        )
    check_message_keys(message)
    try:
        return pb.ChatMessage(**message)
    except (TypeError, ValueError):
        return dict(message)


def _take_openai_options(options: Options) -> Options:
    """Removes and returns the options that are named as in the proto, but have OpenAI's form."""
    taken: Options = {}
    tools = options["tools"] = list(options.get("tools") or ())
    are_openais = [isinstance(tool, Mapping) and "function" in tool for tool in tools]
    if any(are_openais):
        if not all(are_openais):
            raise TypeError("Give all `tools` in OpenAI's form, or all in gateway.proto's.")
        taken["tools"] = options.pop("tools")
    if isinstance(options.get("tool_choice"), Mapping):
        taken["tool_choice"] = options.pop("tool_choice")
    if isinstance(options.get("logprobs"), bool):
        taken["logprobs"] = options.pop("logprobs")
    return taken


def _fields(request_type: Any, options: Options, extra: Options) -> Options:
    """Sorts keyword options into the request's own fields, its sampling and its extra JSON."""
    fields: Options = {}
    sampling: Options = {}
    for name, value in options.items():
        if name == "stop" and isinstance(value, str):
            value = [value]  # A repeated field would take it as one stop for each character.
        elif name == "json_schema" and isinstance(value, Mapping):
            value = msgspec.json.encode(value).decode()
        if name in pb.Sampling.DESCRIPTOR.fields_by_name:
            sampling[name] = value
        elif name in request_type.DESCRIPTOR.fields_by_name:
            fields[name] = value
        elif name not in ("extra_body", *WITHOUT_EFFECT):
            extra[name] = value
    if sampling:
        fields["sampling"] = request_type(sampling=fields.get("sampling")).sampling
        fields["sampling"].MergeFrom(pb.Sampling(**sampling))
    if extra := _joined(extra, options.get("extra_body") or {}):
        extra = _joined(extra, msgspec.json.decode(fields.get("extra_json") or "{}", type=dict))
        fields["extra_json"] = msgspec.json.encode(extra).decode()
    return fields


def _joined(first: Options, second: Mapping[str, Any]) -> Options:
    if repeated := sorted(first.keys() & second.keys()):
        raise TypeError(f"`{repeated[0]}` is given twice, and only one would count. Remove one.")
    return {**first, **second}
