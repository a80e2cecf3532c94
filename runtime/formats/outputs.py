"""A rank's end of the file that all ranks write."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from krn.runtime.files import Draft, is_stream
from krn.runtime.formats.pages import Piece
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.steps import together


class Output:
    """The first rank makes a draft, and the others open that. A stream has no draft, and only the first writes it."""

    def __init__(self, communicator: Communicator, path: Path) -> None:
        self.communicator, self.subject = communicator, f"cannot write {path}"
        self.is_stream = False
        self._path = path
        self._draft: Draft | None = None  # on the first rank
        self._descriptor: int | None = None
        self._name: Path | None = None  # of the draft, on the others

    def open(self, size: int) -> None:
        """Collective. A draft without a name leaves nothing if the job is killed, but only its own node reaches it."""
        for is_named in (False, True):
            made = json.loads(self._together(self._create, size, is_named)[0])
            self.is_stream = made is None
            if self.is_stream or all(self._together(self._join, *made)):
                return
            self.close()

    def _together(self, step: Callable[..., str], *arguments: object) -> list[str]:
        return together(self.communicator, self.subject, partial(step, *arguments))

    def _create(self, size: int, is_named: bool) -> str:
        if self.communicator.rank != 0:
            return ""
        if is_stream(self._path):
            self._path = self._path.absolute()
            return json.dumps(None)
        self._draft = Draft(self._path, is_named=is_named)
        os.ftruncate(self._draft.descriptor, size)
        if self._draft.is_named:
            return json.dumps([self._draft.path.name, None])
        return json.dumps([f"/proc/{os.getpid()}/fd/{self._draft.descriptor}", _identity(self._draft.descriptor)])

    def _join(self, name: str, identity: list[int] | None) -> str:
        """Not empty if this rank has the draft."""
        if self._draft is not None:
            self._descriptor = os.dup(self._draft.descriptor)
        elif identity is None:
            self._name = Path(os.path.realpath(self._path)).with_name(name)
            try:
                self._descriptor = os.open(self._name, os.O_WRONLY)
            except FileNotFoundError:
                raise ValueError("the ranks do not share its folder") from None
        else:
            with suppress(OSError):
                if _identity(name) == identity:  # on another node, that is another process
                    self._descriptor = os.open(name, os.O_WRONLY)
        return "" if self._descriptor is None else "open"

    def write(self, pieces: Iterable[Piece]) -> None:
        """Not collective. Those for a stream are in order, and leave no gap."""
        if self.is_stream:
            if self.communicator.rank == 0:
                with self._path.open("wb") as stream:
                    stream.writelines(data for _, data in pieces)
            return
        assert self._descriptor is not None
        for offset, data in pieces:
            while data:
                written = os.pwrite(self._descriptor, data, offset)
                offset, data = offset + written, data[written:]
        os.fsync(self._descriptor)
        self._close_descriptor()

    def publish(self) -> None:
        """Once all ranks have written."""
        if self._draft is not None:
            self._draft.publish()

    def close(self) -> None:
        """Any rank removes a draft that is left, since its failure may end the others at once."""
        with suppress(OSError):  # the write has failed already
            self._close_descriptor()
        if self._draft is not None:
            self._draft.close()
        if self._name is not None:
            with suppress(OSError):
                self._name.unlink()
        self._draft = self._name = None

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _identity(file: int | str) -> list[int]:
    status = os.stat(file)
    return [status.st_dev, status.st_ino, status.st_nlink, status.st_size, status.st_ctime_ns]
