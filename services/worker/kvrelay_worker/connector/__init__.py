"""What KVRelayConnector does, free of vLLM's types.

In the scheduler's process, `pins` (prefill) and `pulls` (decode) hold the state, and `agent`
makes their network calls on a thread of its own. In each rank's process, `ranks` moves the bytes.
`steps` is what the two sides tell each other.
"""
