"""An explanation for a person to read."""

from collections.abc import Sequence
from typing import Any

from krn.cli.output import counted, in_bytes, say, say_table
from krn.compiler.boxes import describe

_RANKS_SHOWN = 16
_BOXES_SHOWN = 4


def _some(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def show(facts: dict[str, Any]) -> None:
    settings = ", ".join(f"{name}={value}" for name, value in facts["values"].items())
    say(f"kernel {facts['kernel']}{f' with {settings}' if settings else ''}")
    if facts["missing"]:
        say("  This holds for any launch, and the schedule for a large one.")
        say(f"  For footprints and a split, give {', '.join(facts['missing'])}.")
    else:
        _show_domain(facts)
        _show_footprints(facts["footprints"])
    _show_checks(facts["checks"], facts["file"])
    if facts.get("schedule"):
        _show_schedule(facts["schedule"])
    if facts.get("split"):
        _show_split(facts["split"])


def _show_domain(facts: dict[str, Any]) -> None:
    items, where = facts["work_items"], describe(facts["domain"])
    if items["bounds"]:
        where = f"({', '.join(items['bounds'])}), within {where}"
    where += "".join(f", where {name} is an offset in the band" for name in items["skewed"])
    groups = f", in groups of {' x '.join(map(str, facts['group']))}" if facts["group"] else ""
    say(f"  {'' if items['exact'] else 'about '}{counted(items['count'], 'work-item')} over {where}{groups}")


def _show_footprints(footprints: dict[str, dict[str, Any]]) -> None:
    rows = []
    for name, own in footprints.items():
        touched = [
            f"{verb} {_some([describe(box) if box else 'it' for box in own[verb]], _BOXES_SHOWN)}"
            for verb in ("reads", "writes")
            if own[verb]
        ]
        if own["window_from"]:
            touched.append(f"at most: {' and '.join(own['window_from'])} will narrow this when it runs")
        shape = "[]" if own["shape"] is None else list(own["shape"]) or ""
        nothing = "appends to each rank's own slots" if own["mode"] == "push" else "is not touched"
        rows.append((name, f"{own['mode']} {own['type']}{shape}", "; ".join(touched) or nothing))
    say("\nFootprints")
    say_table(rows, indent="  ")


def _show_checks(checks: list[dict[str, Any]], file: str) -> None:
    rows = dict.fromkeys(
        (
            ("" if own["file"] == file else f"{own['file']}:") + f"{own['line']}:{own['column']}",
            own["text"],
            own["kind"],
            "proved" if own["proved"] else "checked",
            own["reason"],
        )
        for own in checks
    )
    say("\nAccesses" if rows else "\nNothing in it can fault.")
    say_table(rows, indent="  ")


def _show_schedule(schedule: dict[str, Any]) -> None:
    say(f"\nSchedule on {schedule['device']}")
    for line in (*schedule["loops"], *(f"Note: {note}." for note in schedule["notes"])):
        say(f"  {line}")


def _show_split(split: dict[str, Any]) -> None:
    if split["unsplit"]:
        say(f"\nNot split: one of {split['ranks']} ranks runs it all, because {split['unsplit']}")
    else:
        say(f"\nSplit over {split['ranks']} ranks as {' x '.join(map(str, split['grid'])) or 1}")
    rows = []
    for rank, part in enumerate(split["parts"][:_RANKS_SHOWN]):
        pieces = [f"{own['name']}{describe(own['box'])} from rank {own['from']}" for own in part["receives"]]
        received = f"receives {in_bytes(part['bytes_received'])}: {_some(pieces, _BOXES_SHOWN)}" if pieces else ""
        rows.append((f"rank {rank}", "idle" if part["items"] is None else describe(part["items"]), received))
    say_table(rows, indent="  ")
    if split["ranks"] > _RANKS_SHOWN:
        say(f"  and {counted(split['ranks'] - _RANKS_SHOWN, 'more rank')}, which --format json lists")
    say(f"\nMoved: {in_bytes(split['bytes_moved'])} a launch. What has not changed since the last is not sent again.")
    say_table(
        (
            (name, in_bytes(own["bytes_moved"]), "ranks reduce into copies, which are then combined" * own["combined"])
            for name, own in split["buffers"].items()
        ),
        indent="  ",
    )
