"""A small blocking client for the gateway's gRPC API."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec

from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceStub

Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
Message = pb.ChatMessage | Mapping[str, Any]


class Client:
    """Calls the gateway whose gRPC address is `target` ("host:port").

    A keyword option is a field of `Sampling` or of the request message in gateway.proto, or
    else any other field of the HTTP API. A failed call raises `grpc.RpcError`.

    With `tls_ca`, a PEM file, it speaks TLS. `tls_cert` and `tls_key` are its own, for mutual TLS.

    During a call it pings every `ping_interval_s`, to notice a server that has vanished. A gateway
    allows any interval, but a gRPC proxy before it may hang up if that is under five minutes.
    """

    def __init__(
        self,
        target: str,
        *,
        timeout_s: float | None = None,
        api_key: str | None = None,
        tls_ca: str = "",
        tls_cert: str = "",
        tls_key: str = "",
        ping_interval_s: float = 360,
    ) -> None:
        if (tls_cert or tls_key) and not (tls_cert and tls_key and tls_ca):
            raise ValueError("mutual TLS needs tls_ca, tls_cert and tls_key")
        network = Network((api_key,) if api_key else (), tls_cert, tls_key, tls_ca)
        self._channel = rpc.blocking_channel(target, network, ping_interval_s)
        self._stub = GatewayServiceStub(self._channel)
        self._timeout_s = timeout_s

    def generate(self, prompt: Prompt, **options: Any) -> pb.GenerateResponse:
        """Completes text or token ids, or a list of either."""
        return self._stub.Generate(_generate_request(prompt, options), timeout=self._timeout_s)

    def generate_stream(
        self, prompt: Prompt, **options: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams a completion in chunks. Closing the generator cancels the request."""
        request = pb.GenerateStreamRequest(request=_generate_request(prompt, options))
        yield from _chunks(self._stub.GenerateStream(request, timeout=self._timeout_s))

    def chat(self, messages: Iterable[Message], **options: Any) -> pb.ChatResponse:
        return self._stub.Chat(_chat_request(messages, options), timeout=self._timeout_s)

    def chat_stream(
        self, messages: Iterable[Message], **options: Any
    ) -> Generator[pb.ChatResponse, None, None]:
        """Streams a chat's answer in chunks. Closing the generator cancels the request."""
        request = pb.ChatStreamRequest(request=_chat_request(messages, options))
        yield from _chunks(self._stub.ChatStream(request, timeout=self._timeout_s))

    def models(self) -> list[str]:
        response = self._stub.ListModels(pb.ListModelsRequest(), timeout=self._timeout_s)
        return [model.id for model in response.models]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _chunks(call: Any) -> Generator[Any, None, None]:
    try:
        for response in call:
            yield response.chunk
    finally:
        call.cancel()


def _generate_request(prompt: Prompt, options: dict[str, Any]) -> pb.GenerateRequest:
    request = pb.GenerateRequest(**_fields(pb.GenerateRequest, options))
    is_single = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], int))
    prompts: Sequence[Any] = [prompt] if is_single else prompt
    for item in prompts:
        if isinstance(item, str):
            request.prompts.append(item)
        else:
            request.prompt_token_ids.add(ids=item)
    return request


def _chat_request(messages: Iterable[Any], options: dict[str, Any]) -> pb.ChatRequest:
    return pb.ChatRequest(messages=messages, **_fields(pb.ChatRequest, options))


def _fields(request_type: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Sorts keyword options into the request's own fields, its sampling and its extra JSON."""
    fields: dict[str, Any] = {}
    extra = {}
    for name, value in options.items():
        if name == "stop" and isinstance(value, str):
            value = [value]  # A repeated field would take it as one stop for each character.
        elif name == "json_schema" and isinstance(value, Mapping):
            value = msgspec.json.encode(value).decode()
        if name in pb.Sampling.DESCRIPTOR.fields_by_name:
            fields.setdefault("sampling", {})[name] = value
        elif name in request_type.DESCRIPTOR.fields_by_name:
            fields[name] = value
        else:
            extra[name] = value
    if extra:
        extra |= msgspec.json.decode(fields.get("extra_json") or "{}")
        fields["extra_json"] = msgspec.json.encode(extra).decode()
    return fields
