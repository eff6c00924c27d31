"""The fields of vLLM's own request models. As a program, it prints them as JSON."""

import json
from typing import get_args


def request_fields():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    (message,) = get_args(ChatCompletionRequest.model_fields["messages"].annotation)
    (vllms_own,) = (kind for kind in get_args(message) if kind.__name__.startswith("Custom"))
    return {
        "generate": list(CompletionRequest.model_fields),
        "chat": list(ChatCompletionRequest.model_fields),
        "message": list(vllms_own.__annotations__),
    }


if __name__ == "__main__":
    print(json.dumps(request_fields()))
