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
    say(f"{'program' if 'is_program' in facts else 'kernel'} {facts['kernel']}{f' with {settings}' * bool(settings)}")
    if "is_program" in facts:
        _show_program(facts)
        return
    if facts["missing"]:
        say("  This holds for any launch, and the schedule for a large one.")
        say(f"  For footprints and a split, give {', '.join(facts['missing'])}.")
    else:
        _show_domain(facts)
        _show_footprints(facts["footprints"])
    _show_checks(facts["checks"], facts["file"])
    if facts.get("schedule"):
        say()
        _show_schedule(facts["schedule"])
    if facts.get("split"):
        _show_split(facts["split"])
        _show_excesses(facts["split"]["excesses"], facts["file"], "\n")


def _show_program(facts: dict[str, Any]) -> None:
    if facts["missing"]:
        say("  This holds for any call, and each schedule for a large launch.")
        say(f"  For the figures of a run, give {', '.join(facts['missing'])}.")
    say("\nSteps")
    for number, step in enumerate(facts["steps"], 1):
        say(f"  {number:{len(str(len(facts['steps'])))}}  {step}")
    if facts["fusion"]:
        say("\nFusion")
    for note in facts["fusion"]:
        say(f"  {note[0].upper()}{note[1:]}.")
    for own in facts["kernels"]:
        say(f"\nKernel {own['kernel']}, launched at line{'s' * (len(own['lines']) > 1)} {str(own['lines'])[1:-1]}")
        if own.get("domain"):
            _show_domain(own)
        if split := own.get("split"):
            grid = " x ".join(map(str, split["grid"]))
            if split["unsplit"] or grid:
                say(f"  one rank runs it all, because {split['unsplit']}" if split["unsplit"] else f"  split as {grid}")
            _show_excesses(split["excesses"], facts["file"], "  ")
        checked = [check for check in own["checks"] if not check["proved"]]
        say("  Checks that remain:" if checked else "  Nothing in it can fault.")
        say_table(_check_rows(checked, facts["file"]), indent="    ")
        _show_schedule(own["schedule"], "  ")
    if "run" in facts:
        _show_run(facts["run"])


def _amounts(amounts: dict[str, Any], ranks: int) -> str:
    launches = f"{amounts['launches']} launch{'es' * (amounts['launches'] != 1)}, {counted(amounts['waits'], 'wait')}"
    sent = f"{counted(amounts['messages'], 'message')}, {counted(amounts['collectives'], 'collective')}"
    return launches + f", {sent}, {in_bytes(amounts['bytes_moved'])} moved" * (ranks > 1)


def _show_run(run: dict[str, Any]) -> None:
    ranks, total, loops = run["ranks"], run["total"], run["each_further_turn"]
    say(f"\nA run on {counted(ranks, 'rank')}")
    rows = [("with one turn of each loop that data ends" if loops else "in all", _amounts(total, ranks))]
    rows += [(f"each further turn at step {own['step']}", _amounts(own, ranks)) for own in loops]
    rows.append(("peak memory" + " of a rank" * (ranks > 1), in_bytes(max(run["peak_bytes"]))))
    say_table(rows, indent="  ")
    notes = {
        "These are estimates, from a sample of the turns of a long loop.": run["is_sampled"],
        "Where data decides a branch, the side with more launches is counted.": run["has_branches_on_data"],
        "Left out: the elements of other ranks that indices from data lead to.": run["has_ghosts"],
        f"Left out, since data decides their sizes: the launches at line {str(run['lines_left_out'])[1:-1]}.": run[
            "lines_left_out"
        ],
    }
    for note in filter(notes.get, notes):
        say(f"  {note}")
    if ranks > 1:
        say()
        columns = zip(total["bytes_sent"], total["bytes_received"], run["peak_bytes"], strict=True)
        table = [(f"rank {rank}", *map(in_bytes, own)) for rank, own in enumerate(columns)]
        say_table([("", "sends", "receives", "peak memory"), *table[:_RANKS_SHOWN]], indent="  ")
        _show_other_ranks(ranks)


def _show_other_ranks(ranks: int) -> None:
    if ranks > _RANKS_SHOWN:
        say(f"  and {counted(ranks - _RANKS_SHOWN, 'more rank')}, which --format json lists")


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
        if own["indices_from"]:
            touched.append(f"at most: its indices come from {' and '.join(own['indices_from'])}")
        shape = "[]" if own["shape"] is None else list(own["shape"]) or ""
        nothing = "appends to each rank's own slots" if own["mode"] == "push" else "is not touched"
        rows.append((name, f"{own['mode']} {own['type']}{shape}", "; ".join(touched) or nothing))
    say("\nFootprints")
    say_table(rows, indent="  ")


def _check_rows(checks: list[dict[str, Any]], file: str) -> dict[tuple[str, ...], None]:
    return dict.fromkeys(
        (
            ("" if own["file"] == file else f"{own['file']}:") + f"{own['line']}:{own['column']}",
            own["text"],
            own["kind"],
            "proved" if own["proved"] else "checked",
            own["reason"],
        )
        for own in checks
    )


def _show_checks(checks: list[dict[str, Any]], file: str) -> None:
    rows = _check_rows(checks, file)
    say("\nAccesses" if rows else "\nNothing in it can fault.")
    say_table(rows, indent="  ")


def _show_schedule(schedule: dict[str, Any], indent: str = "") -> None:
    say(f"{indent}Schedule on {schedule['device']}")
    for line in (*schedule["loops"], *(f"Note: {note}." for note in schedule["notes"])):
        say(f"{indent}  {line}")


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
    _show_other_ranks(split["ranks"])
    say(f"\nMoved: {in_bytes(split['bytes_moved'])} a launch. What has not changed since the last is not sent again.")
    notes = {
        "combined": "ranks reduce into copies, which are then combined",
        "has_ghosts": "and the elements of other ranks that its indices from data lead to",
    }
    say_table(
        (
            (name, in_bytes(own["bytes_moved"]), next((text for key, text in notes.items() if own[key]), ""))
            for name, own in split["buffers"].items()
        ),
        indent="  ",
    )


def _show_excesses(excesses: list[dict[str, Any]], file: str, before: str) -> None:
    for own in excesses:
        place = ("" if own["file"] == file else f"{own['file']}:") + f"{own['line']}:{own['column']}"
        amount = f"{in_bytes(own['bytes'])} of {own['buffer']}, {own['bytes'] / own['share_bytes']:.1f} times its share"
        say(f"{before}Rank {own['rank']} holds {amount}, for `{own['text']}` at {place}: {own['reason']}.")
