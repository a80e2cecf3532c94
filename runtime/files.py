"""Writes a file so that it appears whole or not at all, and stays the file that it was."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def is_stream(path: Path) -> bool:
    """Whether it can only be written into, not replaced: a pipe, a device, or an open file that has no name."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    return path.exists() and not Path(os.path.realpath(path)).is_file()


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[Path]:
    """The file to write. If the block ends well, its contents become those of `path`, or of what that links to.

    An old file keeps its permissions. With `mode` the file is krn's own, and nothing at `path` is kept or followed.
    """
    if mode is None and is_stream(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder, "contents"))
            with temporary.open("rb") as source, path.open("wb") as sink:
                shutil.copyfileobj(source, sink)
        return
    target = Path(os.path.realpath(path)) if mode is None else path
    temporary = target.with_name(f".{target.name[-50:]}.{os.urandom(6).hex()}.part")
    try:
        old = target.stat() if mode is None else None
    except FileNotFoundError:
        old = None
    try:
        temporary.touch((mode or 0o666) if old is None else 0o600, exist_ok=False)
    except OSError as error:
        error.filename = str(path)
        raise
    try:
        yield temporary
        if old is not None:
            _inherit(temporary, target, old)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _inherit(new: Path, target: Path, old: os.stat_result) -> None:
    """As far as this user and the file system allow. The rights of one group never pass to another."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    with suppress(OSError):
        shutil.copystat(target, new)  # access control lists too
        os.utime(new)
        if new.stat().st_gid != old.st_gid:
            new.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)
