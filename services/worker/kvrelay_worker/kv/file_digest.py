"""The SHA-256 of a file, cached on disk so that only vLLM reads a weight file at each start."""

import contextlib
import fcntl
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

Stamp = tuple[object, ...]


def stamp_of(path: Path) -> Stamp:
    """A file's identity and times, which differ once the path has other bytes.

    Any write changes the ctime, which no one can set back.
    """
    stat = path.stat()
    return str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_file_digest(path: Path) -> str:
    """`file_digest`, from the cache if the file has not changed.

    Of the ranks and workers that ask at once, one reads the file, and the others wait for it.
    """
    stamp = stamp_of(path)
    if time.time() - path.stat().st_ctime <= _SETTLED_S:
        return file_digest(path)
    cache_path = _cache_path(stamp)
    with contextlib.suppress(OSError, ValueError):
        digest = cache_path.read_text()
        if _DIGEST.fullmatch(digest):
            return digest
    try:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with cache_path.open("a+", errors="replace") as cached:
            fcntl.flock(cached, fcntl.LOCK_EX)
            cached.seek(0)
            digest = cached.read()
            if not _DIGEST.fullmatch(digest):
                digest = file_digest(path)
                cached.truncate(0)
                cached.write(digest if stamp == stamp_of(path) else "")
            return digest
    except OSError as error:
        log.warning("the next start will read %s again: %s", path.name, error)
        return file_digest(path)


def _cache_path(stamp: Stamp) -> Path:
    # Path.expanduser raises an error for a user who has no home, as in some containers.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "kvrelay", "digests", hashlib.sha256(repr(stamp).encode()).hexdigest())
