"""The command line's HTTP calls to a gateway."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from kvrelay.errors import SetupError

# A gateway on this machine or in this fleet is not behind the host's http_proxy.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(
    url: str, body: object = None, headers: Mapping[str, str] | None = None, timeout_s: float = 5
) -> tuple[int, Any]:
    """POSTs `body`, or else GETs. Returns the status and the JSON, or raises SetupError."""
    data = None if body is None else json.dumps(body).encode()
    try:
        request = urllib.request.Request(
            url, data, {"Content-Type": "application/json", **(headers or {})}
        )
        try:
            response = _opener.open(request, timeout=timeout_s)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)
    except (OSError, ValueError, HTTPException) as error:
        raise SetupError(
            f"no gateway answers at {url}: {getattr(error, 'reason', error)}"
        ) from None


def read_fleet(gateway_url: str) -> dict[str, Any]:
    status, document = call(f"{gateway_url.rstrip('/')}/fleet")
    if status != 200 or not isinstance(document, dict) or "workers" not in document:
        raise SetupError(f"{gateway_url} is not a kvrelay gateway: /fleet gave status {status}")
    return document
