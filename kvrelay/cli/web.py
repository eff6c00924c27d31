"""The command line's HTTP calls to a gateway."""

import json
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import TYPE_CHECKING, Any

from kvrelay.errors import SetupError
from kvrelay.net.network import Network

if TYPE_CHECKING:
    from kvrelay.replay.trace import Arrival


def _tls_context(ca: str, check_hostname: bool) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca or None)
    except OSError as error:
        raise SetupError(f"cannot read a certificate from {ca}: {error}") from None
    # So that the server's own certificate can be trusted in place of its authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = check_hostname
    return context


class GatewayClient:
    """A blocking JSON client for one gateway, whose errors say what to change."""

    def __init__(self, url: str, network: Network, check_hostname: bool = True) -> None:
        self.url = url.rstrip("/")
        self.has_api_key = bool(network.tokens)
        self._headers = {"Content-Type": "application/json"}
        if network.tokens:
            self._headers["Authorization"] = f"Bearer {network.tokens[0]}"
        # Reading the system's authorities is slow. After a redirect, urllib reads them itself.
        is_plain = url.startswith("http://") and not network.ca
        context = None if is_plain else _tls_context(network.ca, check_hostname)
        # A gateway on this machine or in this fleet is not behind the host's http_proxy.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )

    def call(
        self,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = 5,
    ) -> tuple[int, Any]:
        """POSTs `body`, or else GETs. Returns the status and the JSON, or raises SetupError."""
        status, reply = self._exchange(path, body, headers, timeout_s)
        try:
            return status, json.loads(reply)
        except ValueError as error:
            raise SetupError(self._why_no_answer(path, error)) from None

    def _exchange(
        self, path: str, body: object, headers: Mapping[str, str] | None, timeout_s: float
    ) -> tuple[int, bytes]:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(
                self.url + path, data, {**self._headers, **(headers or {})}
            )
            try:
                response = self._opener.open(request, timeout=timeout_s)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, response.read()
        except (OSError, ValueError, HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise SetupError(self._why_no_answer(path, cause)) from None

    def _why_no_answer(self, path: str, cause: object) -> str:
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = f"is not trusted ({cause.verify_message}); pass its authority as --tls-ca"
            return f"the certificate of {self.url} {why}"
        if getattr(cause, "reason", "") == "WRONG_VERSION_NUMBER":
            return f"{self.url} does not speak TLS; use http://, and no --tls-ca"
        if isinstance(cause, ConnectionResetError | ssl.SSLError):
            cure = "pass --tls-ca, or an https:// URL as --gateway"
            if self.url.startswith("https:"):
                cure = "ask the --registry instead, in case it wants a client's certificate"
            return f"{self.url} hung up, as a gateway with TLS does; {cure}"
        return f"no gateway answers at {self.url}{path}: {cause}"

    def fleet(self) -> dict[str, Any]:
        """The document that /fleet serves. Raises SetupError."""
        status, document = self.call("/fleet")
        if status == 401:
            raise SetupError(f"the API key for {self.url} is missing or wrong; set KVRELAY_API_KEY")
        if status != 200 or not isinstance(document, dict) or "workers" not in document:
            raise SetupError(f"{self.url} is not a kvrelay gateway: /fleet gave status {status}")
        return document

    def trace(self, model: str, window_s: float) -> "list[Arrival]":
        """The model's load in the last `window_s`, which /trace serves. Raises SetupError."""
        from kvrelay.replay.trace import read_trace  # Slow, and only `balance` needs it.

        query = urllib.parse.urlencode({"model": model, "seconds": window_s})
        status, reply = self._exchange(f"/trace?{query}", None, None, timeout_s=10)
        if status != 200:
            raise SetupError(f"{self.url}/trace gave status {status}")
        return read_trace(reply.decode().splitlines())
