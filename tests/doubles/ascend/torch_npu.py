"""The little of torch_npu that the datadist transport uses."""

from types import SimpleNamespace

npu = SimpleNamespace(current_device=lambda: 0)
