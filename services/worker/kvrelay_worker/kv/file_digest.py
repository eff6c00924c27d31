"""The SHA-256 of a file. A weight file's is remembered, so that only vLLM reads it at a start."""

import contextlib
import hashlib
import logging
import os
import re
import time
from pathlib import Path

log = logging.getLogger(__name__)

_DIGEST = re.compile("[0-9a-f]{64}")
# A file system's clock is coarse, so a file that has just changed may change again unseen.
_SETTLED_S = 2.0


def file_digest(path: Path) -> str:
    # Hugging Face's cache names a large file by its SHA-256, which saves reading it.
    blob = path.resolve()
    if blob.parent.name == "blobs" and _DIGEST.fullmatch(blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path) -> str:
    """Any write changes a file's ctime, which no program can set back, and so its note's name."""
    note, is_settled = _note_of(path), time.time() - path.stat().st_ctime > _SETTLED_S
    with contextlib.suppress(OSError, ValueError):
        if _DIGEST.fullmatch(digest := note.read_text()):
            return digest
    digest = file_digest(path)
    if is_settled and note == _note_of(path):
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
        except OSError as error:
            log.warning("the next start will read %s again: %s", path.name, error)
    return digest


def _note_of(path: Path) -> Path:
    stat = path.stat()
    facts = str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    # Path's own raises an error for a user who has no home, as in some containers.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "kvrelay", "digests", hashlib.sha256(repr(facts).encode()).hexdigest())
