"""Every patch of vLLM, and every edit of its live state. Each function gives its reason.

These rest on vLLM's private parts, so read them first when a new release of vLLM comes.

| Module | Process | What it changes |
|---|---|---|
| `front_end` | Front end | The admission check, a loan's request, the media cache and embeddings |
| `scheduler` | Engine | A request's prompt, length, grammar and blocks, and the order of eviction |
| `pacing` | Engine | The scheduler's order and token budget, before each step |
| `naps` | Engine | The waits around a step that does nothing |
| `loaders` | Each rank | The model loaders, to see the weights |
| `start_errors` | Engine, each rank | vLLM's logger, to keep the cause of a failed start |
| `ascend_c8` | Each rank | vllm-ascend's 8-bit attention layers |
| `cpu_engine` | Each rank | Two faults of the CPU engine |
"""
