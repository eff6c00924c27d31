"""The small model that is served when the user names none."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A branch can move, and workers that had downloaded it on different days would then not pair.
DEFAULT_MODEL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
