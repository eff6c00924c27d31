"""Reads configuration files that people edit, in UTF-8 or UTF-16, and checks IP addresses."""

import codecs
import ipaddress
from pathlib import Path

from kvrelay.errors import SetupError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Every value that matters is ASCII and is checked, so a stray byte in a comment does no harm.
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise SetupError(f"{path} is not text in UTF-8, or in UTF-16 with a byte order mark")
    return text


def checked_ip(value: object, where: str) -> str:
    """The value as a normalized IP address. Raises a SetupError that names `where`."""
    try:
        return str(ipaddress.ip_address(str(value).strip()))
    except ValueError:
        raise SetupError(f"{where} is {value!r}, which is not an IP address") from None
