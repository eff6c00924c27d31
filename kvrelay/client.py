"""A small blocking client for the gateway's gRPC API."""

from collections.abc import Generator, Iterable
from typing import Any, Self

from kvrelay.client_requests import Message, Prompt, chat_request, generate_request
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceStub


class Client:
    """Calls the gateway whose gRPC address is `target` ("host:port").

    A keyword option is a field of `Sampling` or of the request message in gateway.proto, or
    else of the HTTP API. One that would do nothing raises TypeError, and `extra_body` holds fields
    to send unchecked. A failed call raises `grpc.RpcError`.

    `timeout` is the seconds that a whole call may take, and `timeout_s` is its default.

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

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> pb.GenerateResponse:
        """Completes text or token ids, or a list of either."""
        request = generate_request(prompt, options, streams=False)
        return self._stub.Generate(request, timeout=self._deadline_s(timeout))

    def generate_stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams a completion in chunks. Closing the generator cancels the request."""
        request = pb.GenerateStreamRequest(request=generate_request(prompt, options, streams=True))
        return _chunks(self._stub.GenerateStream, request, self._deadline_s(timeout))

    def chat(
        self, messages: Iterable[Message], *, timeout: float | None = None, **options: Any
    ) -> pb.ChatResponse:
        """Answers a chat. Messages and tools may have OpenAI's form, or gateway.proto's."""
        request = chat_request(messages, options, streams=False)
        return self._stub.Chat(request, timeout=self._deadline_s(timeout))

    def chat_stream(
        self, messages: Iterable[Message], *, timeout: float | None = None, **options: Any
    ) -> Generator[pb.ChatResponse, None, None]:
        """Streams a chat's answer in chunks. Closing the generator cancels the request."""
        request = pb.ChatStreamRequest(request=chat_request(messages, options, streams=True))
        return _chunks(self._stub.ChatStream, request, self._deadline_s(timeout))

    def models(self, *, timeout: float | None = None) -> list[str]:
        response = self._stub.ListModels(pb.ListModelsRequest(), timeout=self._deadline_s(timeout))
        return [model.id for model in response.models]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deadline_s(self, timeout: float | None) -> float | None:
        return self._timeout_s if timeout is None else timeout


def _chunks(method: Any, request: Any, timeout_s: float | None) -> Generator[Any, None, None]:
    call = method(request, timeout=timeout_s)
    try:
        for response in call:
            yield response.chunk
    finally:
        call.cancel()
