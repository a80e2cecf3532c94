"""The words of fault reports, with slots for what only a launch knows. Python and the export both fill them in."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Literal, NamedTuple, TypeAlias

from krn.compiler.signature import PAST_TENSE, Site
from krn.dsl.source import Span


class Party(Enum):
    ITEM = "the work-item that faulted"
    OTHER_ITEM = "a race's other work-item"
    OTHER_DID = "what that one did, in the past tense"


Text: TypeAlias = tuple[str | int | Party, ...]  # a number stands for that integer of the evidence


class Label(NamedTuple):
    """For the caret. It applies if the test holds between two integers of the evidence. None stands for 0."""

    text: Text
    test: Literal["lt", "ge"] = "ge"
    left: int | None = None
    right: int | None = None


class Wording(NamedTuple):
    message: Text  # follows the kernel's name
    labels: tuple[Label, ...]  # the first that applies is shown


# Each of these follows the kernel's name. `{}` stands for an accessor's.
OVERLAP = "{} and {} overlap in memory, and {} is written; pass a copy of one"
SAME_ARRAY = (
    "{} and {} are the same array, so they overlap, and a work-item may touch what another writes; pass a second array"
)
OTHER_LABEL: Text = ("work-item ", Party.OTHER_ITEM, " ", Party.OTHER_DID, " it here")  # at a race's second site


def _listed(numbers: Sequence[int]) -> Text:
    return tuple(piece for number in numbers for piece in (", ", number))[1:]


def wording(site: Site) -> Wording:
    name, axes, rest = str(site.name), site.axes, 2 * site.axes
    end: Text = ("..", rest) if site.is_slice else ()
    element: Text = (name, "[", *_listed(range(axes)), *end, "]") if axes else (name,)
    did: Text = ("took the span" if site.is_slice else PAST_TENSE[site.access], " ", *element)

    def labelled(label: str, *message: str | int | Party) -> Wording:
        return Wording(message, (Label((label,)),))

    match site.kind:
        case "out-of-bounds":
            shape = "(", *_listed(range(axes, rest)), ",)" if axes == 1 else ")"
            return Wording((*did, f", but {name} has shape ", *shape), _outside_labels(site))
        case "outside-window":
            return labelled(
                f"not in the window declared for {name}", *did, ", which is outside this work-item's window"
            )
        case "division-by-zero":
            return labelled("the divisor is 0", "divided an integer by zero")
        case "assert":
            return labelled("this is false", f"failed an assert{f': {site.message}' if site.message else ''}")
        case "stack-full":
            return labelled(
                "nothing tests whether this fitted", f"pushed onto {name}, which is full at ", rest, " items"
            )
        case "uninitialized":
            return labelled("nothing has written this element", *did, ", which has never been written")
        case "race":
            first = "work-item ", Party.ITEM, f" {PAST_TENSE[site.access]} it"
            second = "work-item ", Party.OTHER_ITEM, " ", Party.OTHER_DID, " it"
            label = "nothing orders this with the access below"
            return labelled(label, "has a race on ", *element, ": ", *first, " and ", *second)


def _outside_labels(site: Site) -> tuple[Label, ...]:
    axes, labels = site.axes, []
    for axis in range(axes - site.is_slice):
        text = f"axis {axis}: ", axis, " is not in 0..", axes + axis
        labels += [Label(text, "lt", axis), Label(text, "ge", axis, axes + axis)]
    if not site.is_slice:
        return (*labels, Label(()))
    backwards = Label(("it ends before it begins",), "lt", 2 * axes, axes - 1)
    return (*labels, backwards, Label(("it is not within 0..", 2 * axes - 1)))


def program_note(program: str, span: Span, loops: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    """The last note of a report from a program. The value of a loop's variable stands between each two pieces."""
    names = [f"{', ' if number else ' with '}{name} = " for number, (name, _) in enumerate(loops)]
    first, *others = *names, ""
    return f"in program {program}, at line {span.line}{first}", *others
