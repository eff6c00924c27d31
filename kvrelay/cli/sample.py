"""The request with which `kvrelay up` shows that a handoff works."""

import json
import shlex
import time
from collections import Counter
from typing import Any

import click

from kvrelay.cli.web import GatewayClient
from kvrelay.errors import SetupError
from kvrelay.serving_api import openai_api

_QUESTION = "What is the capital of France?"
_ANSWER_TIMEOUT_S = 600.0
_COUNTERS_TIMEOUT_S = 10.0


def show_sample(gateway: GatewayClient, hands_off: bool) -> None:
    """Sends a request, and prints its answer. With `hands_off` its KV must move, and that too."""
    before = {worker["id"]: worker for worker in gateway.fleet()["workers"]}
    model = next(w["models"][0] for w in before.values() if w["role"] == "decode")
    started = time.monotonic()
    path, body, status, answer = _ask(gateway, model, hands_off)
    elapsed_ms = (time.monotonic() - started) * 1000
    if status == 401:
        click.echo("\nNo sample request was made, because the workers want an API key.")
        return
    if status != 200:
        raise SetupError(f"the sample request failed with status {status}: {answer['error']}")
    choice = answer["choices"][0]
    message = choice.get("message", {})
    text = choice.get("text") or message.get("content") or message.get("reasoning") or ""
    click.echo(f"\nPrompt:  {_QUESTION}\nAnswer:  {text.strip()}")
    if hands_off:
        decode = _worker_that_pulled(gateway, before)
        pull = decode["last_pull"]
        click.echo(
            f"Path:    gateway -> {decode['id']}, which pulled the KV cache"
            f" from {pull['prefill_worker']}"
            f"\nHandoff: {pull['blocks']} block{'s' * (pull['blocks'] != 1)},"
            f" {pull['bytes']:,} bytes in {pull['duration_ms']:.1f} ms over {pull['transport']}"
            f" (whole request: {elapsed_ms:,.0f} ms)"
        )
    key = ' -H "Authorization: Bearer $KVRELAY_API_KEY"' if gateway.has_api_key else ""
    click.echo(
        f"\nTry it:\n  curl {gateway.url}{path}{key} -H 'Content-Type: application/json'"
        f" -d {shlex.quote(json.dumps(body))}"
    )


def _ask(
    gateway: GatewayClient, model: str, hands_off: bool
) -> tuple[str, dict[str, Any], int, Any]:
    """Asks the question. Returns the path and body that were sent, and the status and answer."""
    common = {"model": model, "max_tokens": 32, "temperature": 0}
    headers = {openai_api.HANDOFF_HEADER.decode(): "always"} if hands_off else {}
    # A model without a chat template refuses the chat, and so gets a plain completion.
    for path, body in (
        (openai_api.CHAT, {**common, "messages": [{"role": "user", "content": _QUESTION}]}),
        (openai_api.COMPLETIONS, {**common, "prompt": _QUESTION}),
    ):
        status, answer = gateway.call(path, body, headers, _ANSWER_TIMEOUT_S)
        if status != 400:
            break
    return path, body, status, answer


def _worker_that_pulled(gateway: GatewayClient, before: dict[str, Any]) -> Any:
    """Waits for a worker's count of pulls to rise.

    Raises SetupError with the reason if none does. A reason does not end the wait, since it may be
    that of a client who came before the sample.
    """
    deadline = time.monotonic() + _COUNTERS_TIMEOUT_S
    reasons: Counter[str] = Counter()
    while time.monotonic() < deadline:
        for worker in gateway.fleet()["workers"]:
            earlier = before.get(worker["id"], worker)
            if worker["pulls"] > earlier["pulls"]:
                return worker
            for field in "fallbacks", "local_prefills":
                reasons += Counter(worker[field]) - Counter(earlier[field])
        time.sleep(0.1)
    raise SetupError(f"the sample request took no handoff: {', '.join(reasons) or 'cause unknown'}")
