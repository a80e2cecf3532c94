"""Launches at positions that data or the step decides, and the arrays of those positions.

The order of a float's updates at one position is fixed only on the CPU, and there only for one update in a work-item.
So `apart` is `weights` with -0.0 for the sources that meet an earlier one, and takes its place everywhere else.
"""

import numpy as np

from fuzz.fusion.fields import converted, is_integer, plus, real
from fuzz.pieces import statement

NAMES = {"at", "ears", "far", "path", "spots", "kinds", "weights", "apart"}


class Sparse:
    """Writes statements for a `_Writer`."""

    def __init__(self, writer):
        self.writer, self.random, self.symbols = writer, writer.random, writer.grid.symbols

    def _listed(self, name, count, item):
        writer, type_ = self.writer, "i64" if name == "far" else "i32"
        writer.parameter(name, f"read {type_}[{count}, {len(self.symbols)}]")
        return [f"{name}[{item}, {axis}]" for axis in writer.axes]

    def _moved(self, point):
        axis = self.random.choice(self.writer.axes)
        moved = f"(i64({point[axis]}) + {self.writer.step}) % {self.symbols[axis]}"
        return [moved if own == axis and self.writer.has("moving") else at for own, at in enumerate(point)]

    def _beside(self, point, is_kept_inside):
        axis = self.random.choice(self.writer.axes)
        at = plus(point[axis], 1 if is_kept_inside else self.random.choice([-2, -1, 1]))
        return [at if own == axis else index for own, index in enumerate(point)]

    def _weight(self, name, field):
        if is_integer(field.type):
            return f"{field.type}(s + {self.writer.step})"
        return converted(f"{self.writer.parameter(name, 'read f32[T, S]')}[{self.writer.step}, s]", "f32", field.type)

    def source(self, field):
        writer, random, kind = self.writer, self.random, self.random.randrange(8)
        if kind == 0 and writer.has("moving", 1):
            value = converted(f"{writer.parameter('w', 'read f32[T]')}[{writer.step}]", "f32", field.type)
            return statement(f"{field.at(self._listed('path', 'T', writer.step))} += {value};")
        if kind == 1:
            element = field.at(self._listed("spots", "U", "s"))
            return statement(
                f"over (s in 0..U) {{ {element} = {random.choice([f'{element} / 2 + ', ''])}{field.type}(s); }}"
            )
        point = self._listed("at", "S", "s")
        if kind == 2:
            weight = self._weight("apart", field)
            body = f"{field.at(point)} += {weight}; {field.at(self._beside(point, True))} -= {weight} * {weight};"
        elif kind == 3 and field.type[0] != "c":
            body = f"{field.at(point)} = max({field.at(point)}, {self._weight('apart', field)});"
        elif kind == 4 and field.planes:
            body = " ".join(f"{field.at(point, plane)} += {self._weight('weights', field)};" for plane in "01")
        else:
            body = f"{field.at(self._moved(point))} += {self._weight('weights', field)};"
        if random.random() < 0.15:
            body = f"if {random.choice(['s % 3 != 1', f's < {writer.step}'])} {{ {body} }}"
        if random.random() < 0.25:
            return self._launch(field, body)
        return statement(f"over (s in 0..S) {{ {body} }}")

    def _launch(self, field, body):
        writer, name = self.writer, f"inject{len(self.writer.kernels)}"
        used = [own for own in ("at", "weights", "apart") if f"{own}[" in body]
        parameters = [f"{field.name}: readwrite {field.shape(writer.grid)}", *map(writer.parameters.get, used)]
        parameters += [f"sizes: read bool[{', '.join(self.symbols)}]", "t: i64"]
        writer.kernels.append(statement(f"kernel {name}({', '.join(parameters)}) over (s in 0..S) {{ {body} }}"))
        return statement(f"{name}({', '.join([field.name, *used, 'sizes', writer.step])});")

    def receiver(self, field):
        writer, random, kind = self.writer, self.random, self.random.randrange(8)
        heard = writer.parameter(f"heard_{field.name}", f"write {field.type}[T, R]")
        if kind == 0 and writer.has("moving", 1):
            return statement(f"{heard}[{writer.step}, 0] = {field.at(self._listed('path', 'T', writer.step))};")
        point = self._listed("far" if field.has_rules and random.random() < 0.5 else "ears", "R", "r")
        value, row = field.at(point), random.choice([writer.step] * 5 + [f"{writer.step} / 2", "0"])
        if kind in (1, 2):
            value += "".join(f" + 3 * {field.at(self._beside(point, not field.has_rules))}" for _ in range(kind))
        elif kind == 3:
            value = field.at([f"r * {symbol} / R" for symbol in self.symbols])
        else:
            value = field.at(self._moved(point))
        store = f"{heard}[{row}, r] = {value};"
        if random.random() < 0.15:
            store = f"if {random.choice(['r % 3 != 1', f'{real(field.at(point), field.type)} > 0'])} {{ {store} }}"
        return statement(f"over (r in 0..R) {{ {store} }}")


def counts(random, shape):
    return {"S": random.choice([1, 2, 7, 40]), "R": random.choice([1, 3, 9, 60]), "U": min(5, int(np.prod(shape)))}


def fill_in(values, random, is_odd):
    """Gives the arrays of indices their values. In an odd case, some are wild."""
    shape = values["sizes"].shape
    highs, is_crowded = [max(1, length - 1) for length in shape], random.random() < 0.5
    for name in values.keys() & {"at", "ears", "far", "path"}:
        array, data = values[name], np.random.default_rng([len(name), ord(name[0]), *shape])
        array[...] = data.integers(0, highs, array.shape)
        array[data.random(array.shape) < 0.2] = 0
        if is_crowded and len(array):
            array[len(array) // 2 :, :-1] = array[0, :-1]
            array[1::3] = array[0]
        if name == "far":
            array += data.choice([0] * 12 + [-3, -1, 1, 2, 1 << 40], array.shape) * (is_odd or is_crowded)
    if "spots" in values and values["spots"].size:
        spots = np.random.default_rng(shape).choice(int(np.prod(shape)), len(values["spots"]), replace=False)
        values["spots"][...] = np.stack(np.unravel_index(spots, shape), 1)
    if "kinds" in values:
        values["kinds"] %= 5
    for name in sorted(values.keys() & {"at", "ears", "path", "spots", "kinds"}):
        if is_odd and values[name].size and random.random() < 0.12:
            values[name].flat[random.randrange(values[name].size)] = random.choice([-1, 9, max(shape), 1 << 30])
    if "apart" in values:
        values["apart"] = without_meetings(values, "apart")


def without_meetings(values, name):
    at = values["at"].astype(np.int64)
    meets = np.tril(np.abs(at[:, None] - at[None]).max(2) <= 1, -1).any(1)
    return np.where(meets, np.float32(-0.0), values[name])
