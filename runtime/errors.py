"""The errors and the warning that only the runtime raises, beside `KernelFault`."""

from collections.abc import Iterable
from difflib import get_close_matches

from krn.backends.errors import LaunchError
from krn.dsl.errors import KrnError


class UsageError(LaunchError, ValueError):
    """A call other than a launch got bad arguments. Nothing has changed."""


class BadIndexError(UsageError, IndexError):
    """An index that does not fit its buffer."""


class WrongTypeError(UsageError, TypeError):
    """A buffer cannot stand for a number, or cannot be pickled."""


class ExportError(UsageError, BufferError):
    """A buffer cannot share its memory in the way that was asked."""


class UnknownNameError(LaunchError, AttributeError, KeyError):
    """A module has no kernel or type of this name."""

    __str__ = Exception.__str__  # a KeyError would quote the message


class DivergenceError(KrnError):
    """Ranks made different collective calls, or passed different data."""


class UnsplitWarning(UserWarning):
    """A launch cannot be split safely, so one rank runs all of it."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(known)
    close = get_close_matches(name, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(names) or 'none'}"
