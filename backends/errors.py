"""Errors that a device can raise."""

from krn.dsl.errors import KrnError


class BackendError(KrnError):
    """A device, a driver, a package or memory is missing. The message says what to install or change."""


class LaunchError(KrnError):
    """The arguments are wrong, or past a device's limit. Nothing has run."""
