"""A chat message of gateway.proto, as the HTTP API spells it."""

from typing import Any

from kvrelay.v1 import gateway_pb2 as pb


def message_json(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning,
    }
    present = {name: value for name, value in optional.items() if value}
    return {"role": message.role, "content": message.content} | present
