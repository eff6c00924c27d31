"""Whether a prefill worker's KV can serve a decode worker."""

from kvrelay.v1.fleet_pb2 import Worker


def mismatch(prefill: Worker, decode: Worker) -> str | None:
    """The first field that keeps the two apart, or None if they pair."""
    for part in "identity", "layout":
        ours, theirs = getattr(prefill, part), getattr(decode, part)
        if ours == theirs:
            continue
        for field in ours.DESCRIPTOR.fields:
            if getattr(ours, field.name) != getattr(theirs, field.name):
                return f"{part}.{field.name}"
        return part  # They differ in a field that only a later release knows.
    return None if shared_transport(prefill, decode) else "transports"


def shared_transport(prefill: Worker, decode: Worker) -> str | None:
    """Decode's best transport among those that both have."""
    return next((name for name in decode.transports if name in prefill.transports), None)
