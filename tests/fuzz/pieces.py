"""Source text as a tree, so that a failing program can be made smaller."""

from dataclasses import dataclass

STATEMENT = "statement"


@dataclass(eq=False)
class Piece:
    template: str  # with a $ for each part
    parts: tuple = ()
    kind: object = None  # A piece may give way to one of its kind within it.
    simplest: str | None = None  # or to this text

    def __str__(self):
        first, *rest = self.template.split("$")
        return first + "".join(f"{part}{text}" for part, text in zip(self.parts, rest, strict=True))

    def children(self):
        return [part for part in self.parts if isinstance(part, Piece)]

    def nearest(self, kind):
        return [
            found for child in self.children() for found in ([child] if child.kind == kind else child.nearest(kind))
        ]


def text(template, *parts):
    return Piece(template, parts)


def joined(separator, parts):
    return Piece(separator.join("$" * len(parts)), tuple(parts))


def optional(template, *parts):
    return Piece(template, parts, simplest="")


def statement(template, *parts):
    return Piece(template + "\n", parts, STATEMENT, "")


def source_of(program):
    lines, depth = [], 0
    for line in str(program).splitlines():
        lines.append("    " * (depth - line.startswith("}")) + line.strip())
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"


def shrink(program, still_fails):
    """Simplify `program` in place, for as long as `still_fails(source)`."""
    while _simplify(program, still_fails, program, True) | _simplify(program, still_fails, program, False):
        pass


def _simplify(program, still_fails, piece, only_drop):
    options = [] if piece.simplest is None or (only_drop and piece.simplest) else [Piece(piece.simplest)]
    if piece.kind == STATEMENT:
        options.append(joined("", piece.nearest(STATEMENT)))
    elif piece.kind and not only_drop:
        options += piece.nearest(piece.kind)
    before, changed = (piece.template, piece.parts), False
    for option in {str(option): option for option in options if len(str(option)) < len(str(piece))}.values():
        piece.template, piece.parts = option.template, option.parts
        if changed := still_fails(source_of(program)):
            break
        piece.template, piece.parts = before
    # Later statements go first, since they use the earlier ones.
    return any([changed, *[_simplify(program, still_fails, child, only_drop) for child in piece.children()[::-1]]])
