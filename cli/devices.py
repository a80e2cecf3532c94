"""`krn devices`."""

from typing import Any

from krn.backends.errors import BackendError
from krn.cli import flags
from krn.cli.output import say_json, say_table
from krn.runtime.devices import choose, devices_of

BACKENDS = ("cpu", "cuda", "opencl")


def command(form: flags.Format = flags.Form.text) -> None:
    """List the devices that kernels can run on, and why a back end has none."""
    default = choose("auto").name
    entries: list[dict[str, Any]] = []
    for backend in BACKENDS:
        try:
            found, reason = devices_of(backend), "no device"
        except BackendError as error:
            found, reason = [], str(error)
        listed = [
            (own.name, own.obstacle is None, ": ".join(filter(None, (own.description, own.obstacle)))) for own in found
        ]
        entries += [
            {"name": name, "usable": usable, "description": text, "auto": name == default}
            for name, usable, text in listed or [(backend, False, reason)]
        ]
    if form is flags.Form.json:
        say_json(entries)
    else:
        say_table(
            (own["name"], "auto" if own["auto"] else "usable" if own["usable"] else "missing", own["description"])
            for own in entries
        )
