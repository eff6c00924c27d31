"""Ascend NPUs: which one a rank runs on, and the settings of vllm-ascend."""
