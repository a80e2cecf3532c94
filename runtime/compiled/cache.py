"""The disk cache of compiled code. It only saves time: whatever is wrong with it counts as a miss."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from krn import backends, compiler, dsl
from krn.runtime import compiled
from krn.runtime.files import replacing
from krn.runtime.tracing import log

SIZE_LIMIT = 1 << 30
_SUFFIX = ".krncache"
_CHECKSUM_BYTES = 32
_WRITES_BETWEEN_TRIMS = 64


def folder() -> Path:
    if chosen := os.environ.get("KRN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "krn"


def entries() -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder()) as found:
        return [entry for entry in found if _SUFFIX in entry.name]
    return []


def clear() -> None:
    for entry in entries():
        Path(entry.path).unlink(missing_ok=True)


@cache
def _compiler_version() -> str:
    """Of the files that make entries. Their times and sizes change with any edit or upgrade, and are quick to read."""
    files = []
    for package in (dsl, compiler, backends, compiled):
        for directory, subdirectories, names in os.walk(package.__path__[0]):
            subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
            for name in sorted(names):
                with suppress(OSError):
                    status = os.stat(os.path.join(directory, name))
                    files.append((name, status.st_mtime_ns, status.st_size))
    return hashlib.sha256(ascii(files).encode()).hexdigest()


def key_of(*facts: object) -> str:
    """The facts' reprs must be the same in every process."""
    return hashlib.sha256(ascii((_compiler_version(), facts)).encode()).hexdigest()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def load(key: str) -> tuple[Any, bytes] | None:
    """The JSON and the bytes that were saved."""
    try:
        with open(folder() / f"{key}{_SUFFIX}", "rb") as file:
            status = os.fstat(file.fileno())
            # The bytes will be run, so they count only if nobody else could have written them.
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            checksum, body = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, body):
        return None
    text, _, code = body.partition(b"\n")
    return json.loads(text), code


def save(key: str, info: Any, code: bytes = b"") -> None:
    body = json.dumps(info).encode() + b"\n" + code
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder() / f"{key}{_SUFFIX}", mode=0o600) as temporary:
            temporary.write_bytes(_checksum(key, body) + body)
        if int(key[:8], 16) % _WRITES_BETWEEN_TRIMS == 0:
            trim()
    except OSError as error:
        log().info("cannot write to the compile cache in %s: %s", folder(), error.strerror)


def trim(limit: int = SIZE_LIMIT) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    for entry in sorted(entries(), key=lambda entry: entry.stat().st_atime, reverse=True):
        limit -= entry.stat().st_size
        if limit < 0:
            Path(entry.path).unlink(missing_ok=True)
