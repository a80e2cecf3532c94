"""The arrays of a random stencil program, and the expressions that a stage computes from them."""

from dataclasses import dataclass

from fuzz.pieces import Piece, joined

RULES = ("clamp", "wrap", "mirror", "zero", "fill(2)")
TYPES = ("f32", "f64", "i32", "u8", "i64", "i16", "f16", "bf16")


def plus(name, offset):
    return f"{name} {'+-'[offset < 0]} {abs(offset)}" if offset else name


@dataclass(frozen=True)
class Grid:
    symbols: str
    variables: str

    @staticmethod
    def of(axes):
        return Grid("DHW"[-axes:], "zyx"[-axes:])

    def ranges(self, box):
        """`box` has, for each axis, where it begins and how far past the axis's symbol it ends."""
        axes = zip(self.variables, self.symbols, box, strict=True)
        return ", ".join(f"{name} in {begin}..{plus(symbol, end)}" for name, symbol, (begin, end) in axes)


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    mode: str  # or "buffer", for a temporary
    margins: tuple  # how much longer than its symbol each axis is
    border: tuple = ()  # a rule for each axis, or "%" where the stages wrap its indices themselves
    planes: str = ""  # "first" or "last": where it has one more axis, of 2

    def with_plane(self, indices, plane):
        return [plane] * (self.planes == "first") + list(indices) + [plane] * (self.planes == "last")

    def shape(self, grid):
        return f"{self.type}[{', '.join(self.with_plane(map(plus, grid.symbols, self.margins), '2'))}]"

    def at(self, indices, plane="0"):
        return f"{self.name}[{', '.join(self.with_plane(indices, plane))}]"

    @property
    def has_rules(self):
        return bool(self.border) and "%" not in self.border

    def declared(self, grid, mode=None):
        mode = mode or self.mode
        rules = ", ".join(self.with_plane(self.border, "clamp"))
        border = f" border ({rules})" if self.has_rules and mode != "write" else ""
        if mode == "buffer":
            return f"buffer {self.name}: {self.shape(grid)}{border};"
        return f"{self.name}: {mode} {self.shape(grid)}{border}"


def is_integer(type_):
    return type_[0] in "iu"


def real(value, type_):
    """What has an order."""
    return f"({value}).re" if type_[0] == "c" else value


def converted(value, source, target):
    if source == target:
        return value
    if is_integer(source):
        return f"{target}({value} % 16)" + " * 0.06" * (not is_integer(target))
    return f"{target}({real(value, source)}{' * 90.0' * is_integer(target)})"


class Expressions:
    """For one stage. Floats stay bounded over many steps, and every load can change the result's bits."""

    def __init__(self, random, grid, box, features, reach):
        self.random, self.grid, self.box, self.features, self.reach = random, grid, box, features, reach

    def _has(self, feature, chance):
        return feature in self.features and self.random.random() < chance

    def _index(self, field, axis, is_moved):
        name, (begin, end), margin = self.grid.variables[axis], self.box[axis], field.margins[axis]
        extent, offset = plus(self.grid.symbols[axis], margin), self.random.randint(-self.reach, self.reach) * is_moved
        if field.has_rules:
            return plus(name, offset)
        least, most = -begin, margin - end
        if field.border and offset:
            return f"({plus(name, offset)}{f' + {extent}' * (self.random.random() < 0.3)}) % ({extent})"
        if least > most or (offset and self._has("own clamps", 0.3)):
            return f"clamp({plus(name, offset)}, 0, {plus(extent, -1)})"
        return plus(name, self.random.randint(least, most) if margin and is_moved else min(max(offset, least), most))

    def load(self, field, type_, is_centre=False):
        random, axes = self.random, range(len(self.box))
        moved = () if is_centre else random.choice([[random.choice(axes)]] * 2 + [axes])
        indices, axis = [self._index(field, axis, axis in moved) for axis in axes], random.choice(axes)
        extent = plus(self.grid.symbols[axis], field.margins[axis])
        if not is_centre and self._has("far loads", 0.1):
            index = indices[axis]
            indices[axis] = random.choice(["0", f"{extent} - 1 - ({index})", f"({index}) / 2", f"({index}) + shift"])
        elif not is_centre and self._has("faults", 0.1):
            indices[axis] += " + shift"
        elif not is_centre and self._has("upwinding", 0.4):
            test, other = (
                f"{real(self.load(field, field.type, True), field.type)} > {40 if is_integer(field.type) else 0.1}",
                self._index(field, axis, True),
            )
            steps = [f"{indices[axis]} - i64({test})", f"{indices[axis]} + ({test} ? -1 : 1)"] * field.has_rules
            indices[axis] = random.choice([f"{test} ? {indices[axis]} : {other}", *steps])
        elif not is_centre and field.has_rules and self._has("folds", 0.3):
            indices[axis] += " + k"
            value = converted(field.at(indices), field.type, type_)
            return random.choice(
                [f"sum({value} for k in -1..2)", f"{'prod' if type_[0] == 'c' else 'max'}({value} for k in 0..2)"]
            )
        return converted(field.at(indices, random.choice("01")), field.type, type_)

    def value(self, type_, loads, factors=()):
        """Combines the texts `loads`. Each of `factors` is a text, at most 1 if it is a float, with its type."""
        random, is_float, terms = self.random, not is_integer(type_), []
        for load in loads:
            other = random.choice(loads)
            forms = [load] * 6 + [f"max({load}, {other})", f"({load} > {other} ? {load} : {other} / 2)"]
            if type_[0] == "c":
                forms = [load] * 4 + [f"(0.6 + 0.8j) * {load}", f"conj({load})", f"{load} / (1.5 + abs({other}))"]
                forms += [f"exp(1.0j * ({other}).im) * {load}", f"sqrt({load})"] * ("functions" in self.features)
            elif is_float:
                forms += [f"({load} - {other})", f"sqrt(abs({load}))", f"{load} / (1.5 + abs({other}))"]
                if "functions" in self.features:
                    forms += [f"sin({load})", f"exp(-abs({load}))", f"pow(abs({load}) + 0.5, tanh({other}))"] * 2
            else:
                forms += [f"({load} ^ {other})", f"({load} >> 1)"]
            term = random.choice(forms)
            if factors and random.random() < 0.5:
                term = f"{converted(*random.choice(factors), type_)} * {term}"
            weight = f"{random.uniform(0.5, 1.3) / len(loads):.3f}" if is_float else random.choice("135")
            sign = random.choice("++-")
            terms.append(Piece(f" {sign} {weight} * $", (Piece(term, simplest=load),), simplest=""))
        first = random.choice(loads)
        return Piece("$$", (Piece(f"0.3 * {first}" if is_float else first, simplest="1"), joined("", terms)))
