"""Writes a file so that it appears whole or not at all, and stays the file that it was."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

_OPEN_FILES = "/proc/self/fd"


def is_stream(path: Path) -> bool:
    """Whether it can only be written into, not replaced: a pipe, a device, or an open file that has no name."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    return path.exists() and not Path(os.path.realpath(path)).is_file()


class Draft:
    """A new file that may take the place of `path`, or of what that links to. It keeps an old file's permissions.

    With `mode` the file is krn's own, and nothing at `path` is kept or followed. Without `is_named` it gets its name
    only when it is published, if the file system can do that, so even a process that is killed leaves nothing.
    """

    def __init__(self, path: Path, mode: int | None = None, is_named: bool = True) -> None:
        self._target = Path(os.path.realpath(path)) if mode is None else path
        self.path = self._target.with_name(f".{self._target.name[-50:]}.{os.urandom(6).hex()}.part")
        try:
            self._old = self._target.stat() if mode is None else None
        except FileNotFoundError:
            self._old = None
        mode, self.is_named = (mode or 0o666) if self._old is None else 0o600, True
        if not is_named and hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
            with suppress(OSError):
                self.descriptor, self.is_named = os.open(self._target.parent, os.O_TMPFILE | os.O_WRONLY, mode), False
        try:
            if self.is_named:
                self.descriptor = os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
        except OSError as error:
            error.filename = str(path)
            raise

    def publish(self) -> None:
        if not self.is_named:  # with a `src_dir_fd`, Python calls linkat, which can follow the link
            os.link(f"{_OPEN_FILES}/{self.descriptor}", self.path, src_dir_fd=self.descriptor)
        if self._old is not None:
            _inherit(self.path, self._target, self._old)
        self.path.replace(self._target)

    def close(self) -> None:
        """Removes it, unless it has been published."""
        with suppress(OSError):
            os.close(self.descriptor)
        with suppress(OSError):
            self.path.unlink()


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[Path]:
    """The `Draft` to write, which is published if the block ends well. A stream then gets its contents."""
    if mode is None and is_stream(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder, "contents"))
            with temporary.open("rb") as source, path.open("wb") as sink:
                shutil.copyfileobj(source, sink)
        return
    with closing(Draft(path, mode)) as draft:
        yield draft.path
        draft.publish()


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
