"""vLLM's flags for bfloat16 on any CPU."""

BFLOAT16 = ["--dtype", "bfloat16", "--worker-extension-cls", "tests.doubles.bfloat16_unit.Loaded"]
