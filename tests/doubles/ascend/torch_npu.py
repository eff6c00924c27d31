"""The little of torch_npu that the datadist transport uses."""

from types import SimpleNamespace

calls = []


class Event:
    def record(self):
        calls.append("record")

    def synchronize(self):
        calls.append("synchronize")


npu = SimpleNamespace(
    Event=Event,
    current_device=lambda: 0,
    set_device=lambda ordinal: calls.append(f"set_device({ordinal})"),
)
