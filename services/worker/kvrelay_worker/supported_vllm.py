"""Which releases of vLLM kvrelay supports. It imports none, since an old one lacks our imports."""

_OLDEST = (0, 30)
_NEWEST = (0, 36)


def warnings(version: str) -> list[str]:
    """A warning if this release of vLLM is untested, or else none."""
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if _OLDEST <= numbers <= _NEWEST:
        return []
    return [
        f"vLLM {version} is untested: kvrelay supports 0.{_OLDEST[1]} to 0.{_NEWEST[1]}."
        " On Ascend, install vllm-ascend 0.35.0rc1 or 0.30.0rc2, with its vLLM"
    ]
