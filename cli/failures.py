"""How an error ends a command: its exit status, and its report as text or as JSON."""

from typing import Any

from rich.console import Console
from rich.text import Text

from krn.backends.errors import BackendError, LaunchError
from krn.dsl.errors import CompileError, KrnError
from krn.runtime.faults.fault import KernelFault
from krn.runtime.launcher import launched

EXPECTED = (KrnError, OSError, MemoryError)
_STATUSES = ((CompileError, 1), (LaunchError, 2), (OSError, 2), (KernelFault, 3))


def status_of(error: BaseException) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 4)


def _message(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def is_mine_to_report(error: BaseException) -> bool:
    """All ranks raise the same error, unless it comes from one rank's machine."""
    return launched().rank == 0 or isinstance(error, BackendError | OSError | MemoryError)


def show(error: BaseException) -> None:
    if is_mine_to_report(error):
        text = Text(str(error) if isinstance(error, CompileError | KernelFault) else f"error: {_message(error)}")
        text.highlight_regex(r"(?m)^(error|fault\[[a-z-]+\])(?=:)|(?<=  )\^+(?= |$)", "bold red")
        text.highlight_regex(r"(?m)^ +(-->|[0-9]* \||\||=)", "blue")
        Console(stderr=True, soft_wrap=True).print(text)


def as_json(error: BaseException) -> dict[str, Any]:
    report: dict[str, Any] = {"status": "error", "exit_status": status_of(error), "message": _message(error)}
    if isinstance(error, KernelFault):
        report |= {"status": "fault", "fault": error.to_dict()}
    elif isinstance(error, CompileError):
        report["diagnostics"] = [diagnostic.to_dict() for diagnostic in error.diagnostics]
    return report
