"""The version of the protocol between a fleet's services, which must all speak the same one."""

# Raise it with any change that a service of the last release would misread.
PROTOCOL_VERSION = 1


def why_foreign(who: str, version: int) -> str | None:
    """Why this service cannot work with one that speaks `version`. None if it can."""
    if version == PROTOCOL_VERSION:
        return None
    return (
        f"{who} speaks version {version} of kvrelay's protocol, and not {PROTOCOL_VERSION};"
        " run one release of kvrelay on every service"
    )
