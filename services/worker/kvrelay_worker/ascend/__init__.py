"""Finding out which Ascend NPU a rank runs on, and at what address."""
