"""Writes the program `p`: a chain of stages, or a time loop of them.

Each program draws a few features and uses only those, so that most can be fused, and each feature is often the only
thing in the way. Programs are short, since the time to compile them limits a campaign.
"""

from dataclasses import replace
from random import Random

from fuzz.fusion.fields import RULES, TYPES, Expressions, Field, Grid, converted, is_integer, plus, real
from fuzz.fusion.sparse import Sparse
from fuzz.pieces import STATEMENT, Piece, joined, optional, statement, text

RECORDED = "// Its loop is also recorded."

# With the share of programs that have each.
FEATURES = {
    "kernels": 0.3,  # named ones, with borders of their own
    "types": 0.2,
    "insets": 0.35,  # domains that leave out some of their target
    "margins": 0.15,  # arrays of several shapes
    "borders": 0.7,
    "mixed borders": 0.2,
    "% N": 0.15,
    "own clamps": 0.06,
    "planes": 0.1,
    "in place": 0.4,
    "two results": 0.2,
    "conditional stores": 0.1,
    "coefficients": 0.3,
    "step values": 0.25,
    "sources": 0.2,
    "probes": 0.2,
    "listed sources": 0.2,
    "listed receivers": 0.2,
    "moving": 0.3,  # of those
    "materials": 0.08,  # coefficients from a table, by an index from data
    "upwinding": 0.08,
    "edge stages": 0.1,
    "snapshots": 0.05,
    "folds": 0.12,
    "reductions": 0.15,
    "faults": 0.12,
    "far loads": 0.06,
    "slices": 0.06,
    "aliases": 0.05,
    "control": 0.1,
    "inner temporaries": 0.1,
    "recorded": 0.07,
    "red-black": 0.05,
    "three levels": 0.08,
    "moved domains": 0.08,  # whose variables are not their target's indices
    "given domains": 0.08,  # that arguments or the step's number bound
    "inner control": 0.12,
    "second loop": 0.08,
    "functions": 0.1,
    "branches": 0.15,
    "variables": 0.12,  # floats that turns change, and that the program returns
    "constants": 0.1,  # stages that store one, which others may then fold
}
_RECORDABLE = {"types", "insets", "borders", "mixed borders", "% N", "in place", "two results", "folds", "recorded"}


def program(seed):
    return _Writer(Random(seed), is_complex=seed % 10 == 7).program()


class _Writer:
    def __init__(self, random, is_complex):
        self.random, self.features = random, {name for name, share in FEATURES.items() if random.random() < share}
        self.is_recorded = "recorded" in self.features
        self.is_loop = self.is_recorded or random.random() < 0.6
        if self.is_recorded:
            self.features &= _RECORDABLE
        elif not self.is_loop and random.random() < 0.3:
            self.features.add("margins")
        self.grid = Grid.of(random.choice([1, 1, 2, 2, 2, 2, 2, 3, 3]))
        self.axes = range(len(self.grid.symbols))
        self.type = random.choice(["f32"] * 5 + list(TYPES))
        self.type = random.choice(["c64", "c128"]) if is_complex else self.type
        self.rule = random.choice(RULES)
        self.reach = random.choice([1, 1, 1, 2, 3] if self.is_loop else [0, 0, 1, 1, 1, 2, 3])
        self.fields, self.kernels, self.scalars, self.parameters = [], [], [], {}
        self.step = "1"  # the step's number, as a stage may use it

    def has(self, feature, chance=0.6):
        return feature in self.features and self.random.random() < chance

    def parameter(self, name, declaration):
        self.parameters.setdefault(name, f"{name}: {declaration}")
        return name

    def border(self):
        if self.has("% N", 0.8):
            return ("%",) * len(self.axes)
        if self.has("mixed borders"):
            return tuple(self.random.choice(RULES) for _ in self.axes)
        return (self.rule,) * len(self.axes) if self.has("borders", 0.9) else ()

    def field(self, mode, like=None):
        random = self.random
        type_ = random.choice(TYPES) if self.has("types") else self.type
        margins = tuple(random.randint(0, 3) * self.has("margins", 0.8) for _ in self.axes)
        planes = random.choice(["first", "last"]) if self.has("planes", 0.5) else ""
        mode = "readwrite" if self.is_recorded and mode != "read" else mode
        field = Field("abcdefghijklmnopqr"[len(self.fields)] * 2, type_, mode, margins, self.border(), planes)
        field = replace(like, name=field.name, mode=mode, border=field.border) if like else field
        self.fields.append(field)
        return field

    def program(self):
        body = self.time_loop() if self.is_loop else self.chain()
        if self.has("variables", 1):
            body = [text("var level = rate;\n"), *body]
            body += [statement(f"{self.parameter('last_level', 'write f32')} = level;")] * self.has("variables")
        declared = [own for own in self.fields if own.mode != "buffer"]
        sizes = ", ".join(self.grid.symbols)
        parameters = [f"sizes: read bool[{sizes}]", *(own.declared(self.grid) for own in declared)]
        parameters += [*self.parameters.values(), "rate: f32", "shift: i64", "steps: i64"]
        head = f"{RECORDED}\n" * self.is_recorded + f"program p({', '.join(parameters)}) {{\n"
        return text("$$$}\n", joined("", self.kernels), head, joined("", body))

    def temporaries(self, fields):
        return [statement(own.declared(self.grid)) for own in fields if own.mode == "buffer"]

    def chain(self):
        random, body = self.random, []
        made = [self.field(random.choice(["read", "read", "readwrite"])) for _ in range(random.randint(1, 2))]
        for left in reversed(range(random.randint(2, 4))):
            old = [own for own in made if own.mode != "read"]
            modes = ["buffer"] * 4 + ["readwrite"] if left else ["write", "write", "readwrite"]
            target = random.choice(old) if old and self.has("in place", 0.3) else self.field(random.choice(modes))
            targets = [
                target,
                *([self.field("buffer" if left else "write", target)] if self.has("two results") else []),
            ]
            body += [self.stage(targets, [*made, made[-1], made[-1]])]
            made += [own for own in targets if own.mode != "write" and own not in made]
            body += self.extras(made)
        return self.temporaries(self.fields) + body

    def time_loop(self):
        random, before, turn, inner = self.random, [], [], []
        self.step = "1" if self.is_recorded else "t"
        states = [self.field("readwrite" if not n or random.random() < 0.8 else "buffer") for n in range(3)]
        del states[random.choice([1, 1, 2, 2, 3]) :], self.fields[len(states) :]
        readable, swaps = [*states], []
        if random.random() < 0.25:
            helper = self.field("buffer")
            inner += [helper] * self.has("inner temporaries", 0.9)
            turn.append(self.stage([helper], readable))
            readable += [helper, helper]
        for state in states:
            if self.has("red-black", 0.8):
                turn += [self.half_sweep(state, colour) for colour in ("0", "1")]
                continue
            if self.has("three levels", 0.8) and len(self.fields) < 5:
                old, new = self.field("readwrite", state), self.field("buffer", state)
                turn += [self.stage([new], [*readable, state, old]), *self.extras([new])]
                swaps += [statement(f"swap({state.name}, {own.name});") for own in (old, new)]
                continue
            if len(states) > 1 and self.has("in place", 0.8):
                turn += [self.stage([state], readable), *self.extras([state])]
                continue
            new = self.field(random.choice(["buffer", "buffer", "readwrite"]), state)
            turn += [self.stage([new], [*readable, state, state]), *self.extras([new, state])]
            if self.is_recorded or random.random() < 0.15:
                swaps.append(self.stage([state], [new], is_copy=random.random() < 0.5))
            else:
                random.choice([swaps, swaps, turn]).append(statement(f"swap({state.name}, {new.name});"))
            if not self.is_recorded and random.random() < 0.3:
                before.append(self.copy(new, state))
        turn += swaps + self.extras(states)
        self.step, self.scalars, after = "1", [], []
        if not self.is_recorded and random.random() < 0.35:
            kept = random.choice([own for own in self.fields if own not in inner and own.mode != "read"])
            after.append(self.copy(self.field("write", kept), kept))
        outer, turn = [own for own in self.fields if own not in inner], self.temporaries(inner) + turn
        loops = [self.loop(turn), *(optional("$", self.loop(turn)) for _ in range(self.has("second loop", 1)))]
        return [*self.temporaries(outer), *before, *loops, *after]

    def half_sweep(self, field, colour):
        grid, box = self.grid, [(1, margin - 1) for margin in field.margins]
        around = [
            field.at([plus(name, offset * (own == axis)) for own, name in enumerate(grid.variables)])
            for axis in self.axes
            for offset in (-1, 1)
        ]
        value = Expressions(self.random, grid, box, self.features, 1).value(field.type, around, self.factors())
        test = f"({' + '.join(grid.variables)}) % 2 == {colour}"
        return statement(f"over ({grid.ranges(box)}) {{ if {test} {{ {field.at(grid.variables)} = $; }} }}", value)

    def loop(self, turn):
        steps = "0..steps"
        if self.has("control", 0.7):
            steps = self.random.choice(["1..steps + 1", "0..steps step 2", "steps..0 step -1", "0..5", "shift..steps"])
        if self.has("control", 0.2):
            at = self.random.randint(0, len(turn))
            turn = [*turn[:at], statement("if t == 6 { break; }"), *turn[at:]]
        if self.has("control", 0.15):
            total = self.parameter("total_i64", "readwrite i64")
            return text(
                f"for _ in 0..1 {{\nvar t = 0;\nwhile t < steps && {total} != 7 {{\n$t += 1;\n}}\n}}\n",
                joined("", turn),
            )
        loop = text(f"for t in {steps} {{\n$}}\n", joined("", turn))
        return statement("for round in 0..2 {\n$}", loop) if self.has("control", 0.3) else loop

    def whole(self, field):
        return [(0, margin) for margin in field.margins]

    def copy(self, target, source):
        planes, at = "01" if target.planes else "0", self.grid.variables
        stores = " ".join(f"{target.at(at, plane)} = {source.at(at, plane)};" for plane in planes)
        return statement(f"over ({self.grid.ranges(self.whole(target))}) {{ {stores} }}")

    def factors(self):
        """What a block may use beside the fields."""
        factors, last = [*self.scalars], self.grid.variables[-1]
        if self.has("coefficients"):
            axis = self.random.choice(self.axes)
            name = self.parameter(f"along{axis}", f"read f32[{self.grid.symbols[axis]} + 3]")
            factors += [(f"{name}[{self.grid.variables[axis]}]", "f32"), ("rate", "f32"), (f"({last} & 7)", "i64")]
        if self.has("materials"):
            kinds = self.parameter("kinds", f"read i32[{', '.join(f'{own} + 3' for own in self.grid.symbols)}]")
            factors += [
                (f"{self.parameter('table', 'read f32[5]')}[{kinds}[{', '.join(self.grid.variables)}]]", "f32")
            ] * 3
        if self.has("variables", 0.8):
            factors += [("level", "f32")]
        if self.has("step values"):
            wavelet = self.parameter("w", "read f32[T]")
            factors += [(f"{wavelet}[{self.step}]", "f32"), (f"({self.step} + {last})", "i64")]
        return factors

    def stage(self, targets, readable, is_copy=False):
        random, grid, first = self.random, self.grid, targets[0]
        sources = [own for own in readable if own not in targets]
        if self.has("coefficients", 0.5) and len(self.fields) < 9:
            sources.append(self.field("read"))
        is_kernel = self.is_recorded or self.has("kernels") or self.has("slices") or self.has("aliases")
        if is_kernel:
            sources = list({own.name: replace(own, border=self.border()) for own in sources}.values())
        needs_room = any(not own.border and own.margins == first.margins for own in sources)
        box = self.whole(first)
        if self.has("insets") or (needs_room and (self.is_loop or random.random() < 0.5)):
            insets = [self.reach] * 6 + [0, 1, 2] * ("insets" in self.features)
            box = [(random.choice(insets), end - random.choice(insets)) for _, end in box]
        make = Expressions(random, grid, box, self.features, self.reach)
        factors, lines, is_updated = [] if is_kernel else self.factors(), [], False
        for target, plane in ((own, plane) for own in targets for plane in ("01" if own.planes else "0")):
            count = 1 if is_copy else random.randint(1, 4)
            loads = [make.load(random.choice(sources), target.type, is_copy) for _ in range(count * bool(sources))]
            element = target.at(grid.variables, plane)
            if target.mode != "write" and (not loads or target in readable or self.has("in place", 0.4)):
                loads, is_updated = [*loads, element], True
            store = text(f"{element} = $;", loads[0] if is_copy else make.value(target.type, loads, factors))
            if self.has("constants", 0.3):
                constant = random.choice(["0.0", "-0.0", "1.0", "0.7", "3.0"] if not is_integer(target.type) else "013")
                store = text(f"{element} = {constant};")
            one, other = (real(own, target.type) for own in (loads[0], loads[-1]))
            if self.has("conditional stores"):
                test = random.choice([f"({' + '.join(grid.variables)}) % 2 == 0", f"{one} > {other} / 2"])
                store = text(f"if {test} {{ $ }}", store)
            if self.has("inner control", 0.4):
                store = self.controlled(element, loads, f"{one} > {other}", store)
            lines.append(statement("$", store))
        if self.has("faults", 0.5):
            lines.append(statement(self.fault(one)))
        if not is_kernel and self.has("reductions", 0.3):
            lines.append(statement(self.update(loads[0], targets[-1].type)))
        block = text(f"over {self.domain(box, is_kernel)}\n$}}", joined("", lines))
        launch = self.launch(block, targets, sources, is_updated) if is_kernel else statement("$", block)
        return self.sometimes(launch, 0.3)

    def sometimes(self, launch, chance):
        if not self.has("branches", chance) or launch.kind != STATEMENT:
            return launch
        test = self.random.choice(
            [f"{self.step} % 3 != 1", f"{self.step} < 5", f"{self.step} == steps - 1", "steps > 7"]
        )
        if self.random.random() < 0.7:
            return statement(f"if {test} {{\n$}}", launch)
        other = next((self.source(own) for own in self.fields if own.mode == "readwrite"), "")
        return statement(f"if {test} {{\n$}} else {{\n$}}", launch, other)

    def controlled(self, element, loads, test, store):
        forms = [
            f"if {test} {{ return; }}\n$",
            f"if {self.grid.variables[0]} < 3 {{ {element} = {loads[0]}; }} else {{ $ }}",
            f"for n in 0..{self.random.choice(['2', 'shift + 1'])} {{ $ }}",
            f"{element} = {loads[-1]};\n$",
        ]
        return text(self.random.choice(forms), store)

    def domain(self, box, is_kernel):
        """With the start of its block."""
        ranges, lets = self.grid.ranges(box).split(", "), ""
        axis = self.random.choice(self.axes)
        name, symbol, (begin, end) = self.grid.variables[axis], self.grid.symbols[axis], box[axis]
        if self.has("moved domains"):
            by = self.random.choice([-1, 1, 2])
            ranges[axis], lets = f"at in {begin + by}..{plus(symbol, end + by)}", f" let {name} = {plus('at', -by)};"
            ranges = ranges[:: self.random.choice([1, 1, -1])]
        elif self.has("given domains") and not is_kernel:
            given, end = self.random.choice([self.parameter(f"p{name}", "i64")] * 3 + [self.step]), plus(symbol, end)
            bounds = [f"{begin} + {given}..{end}", f"max({begin}, {given} - 2)..min({end}, {given} + 3)"]
            ranges[axis] = f"{name} in {self.random.choice(bounds)}"
        return f"({', '.join(ranges)}) {{{lets}"

    def fault(self, load):
        """Fails only where `shift` is not 0, but for some that is a fact of the data."""
        place = " + ".join(self.grid.variables)
        return self.random.choice(
            [
                f'assert(shift == 0 || i64(f64({load}) * 977.0) % 31 != 0, "unlucky");',
                f"assert({place} + shift * 40 < 200 || shift == 0);",
                f"let unused = 7 / (({place}) % 9 + 1 - shift);",
            ]
        )

    def launch(self, block, targets, sources, is_updated):
        grid, name, used = self.grid, f"k{len(self.kernels)}", str(block)
        sources = [own for own in sources if f"{own.name}[" in used]
        parameters = [own.declared(grid, "read") for own in sources]
        for own in targets:
            mode = "readwrite" if is_updated and own.mode != "write" else "write"
            parameters.append(replace(own, border=()).declared(grid, mode))
        arguments = [own.name for own in sources + targets]
        twins = [own for own in sources if own.shape(grid) == targets[0].shape(grid)]
        is_sliced = False
        if twins and targets[0].mode != "write" and self.has("aliases", 0.5):
            arguments[sources.index(twins[0])] = self.random.choice([targets[0], twins[-1]]).name
        elif is_sliced := self.has("slices", 0.7):
            for n, own in enumerate(sources + targets):
                begin = self.random.randint(0, 1)
                ends = (
                    plus(symbol, margin + begin - 1) for symbol, margin in zip(grid.symbols, own.margins, strict=True)
                )
                arguments[n] = own.at([f"{begin}..{end}" for end in ends], "..")
        arguments.append("shift")
        if any(margin for own in targets for margin in own.margins):
            arguments += [f"{symbol} = {plus(symbol, -is_sliced)}" for symbol in grid.symbols]
        head = f"kernel {name}({', '.join(parameters)}, shift: i64) "
        self.kernels.append(optional("$$\n", head, block))
        return statement(f"{name}({', '.join(arguments)});")

    def update(self, value, type_):
        total = self.parameter(f"total_{type_}", f"readwrite {type_}")
        return f"{total} += {value};" if type_ in ("f32", "i32", "c64", "c128") else f"{total} = max({total}, {value});"

    def extras(self, fields):
        """Stages other than sweeps over the grid."""
        kinds = {"sources": self.source, "probes": self.probe, "edge stages": self.edge, "snapshots": self.snapshot}
        kinds |= {"reductions": self.reduction, "step values": self.scalar, "variables": self.assignment}
        kinds |= {"listed sources": Sparse(self).source, "listed receivers": Sparse(self).receiver}
        written = [own for own in fields if own.mode != "read"]
        made = [make(self.random.choice(written)) for kind, make in kinds.items() if written and self.has(kind, 0.45)]
        return [self.sometimes(own, 0.6) for own in made]

    def assignment(self, field):
        values = [f"sin(rate * f32({self.step}))", f"sqrt(f32({self.step})) * 0.1", "0.5 * level + 0.1", "0.7"]
        return statement(f"level = {self.random.choice(values)};")

    def point(self):
        chosen = [self.parameter(f"p{name}", "i64") for name in self.grid.variables]
        return self.random.choice(
            [chosen, chosen, [f"{symbol} / 2" for symbol in self.grid.symbols], ["0"] * len(chosen)]
        )

    def source(self, field):
        value = converted(f"{self.parameter('w', 'read f32[T]')}[{self.step}]", "f32", field.type)
        return statement(f"{field.at(self.point())} {self.random.choice(['+=', '+=', '='])} {value};")

    def probe(self, field):
        trace, point, name = f"trace_{field.name}", self.point(), self.grid.variables[-1]
        if self.random.random() < 0.6:
            return statement(f"{self.parameter(trace, f'write {field.type}[T]')}[{self.step}] = {field.at(point)};")
        line = self.parameter(f"line_{field.name}", f"write {field.type}[T, W]")
        return statement(f"over (x in 0..W) {{ {line}[{self.step}, x] = {field.at([*point[:-1], name])}; }}")

    def edge(self, field):
        """Sets one face: to a constant, to the layer beside it, or to the layer beside the opposite face."""
        grid, axis = self.grid, self.random.choice(self.axes)
        last = plus(grid.symbols[axis], field.margins[axis] - 1)
        target, source = self.random.choice([("0", "1"), (last, f"{last} - 1"), ("0", f"{last} - 1"), (last, None)])
        others = Grid(*(own[:axis] + own[axis + 1 :] for own in (grid.symbols, grid.variables)))

        def on(layer):
            return field.at([layer if own == axis else grid.variables[own] for own in self.axes])

        store = f"{on(target)} = {on(source) if source else 1};"
        if self.random.random() < 0.4:
            store += f" {on(last)} = {on(self.random.choice(['1', f'{last} - 1']))};"
        box = [own for n, own in enumerate(self.whole(field)) if n != axis]
        return statement(f"over ({others.ranges(box)}) {{ {store} }}" if box else store)

    def snapshot(self, field):
        grid = self.grid
        history = self.parameter(f"history_{field.name}", f"write {field.type}[T, {', '.join(grid.symbols)}]")
        when = self.random.choice([self.step, self.step, f"{self.step} / 3", f"{self.step} % 2", "0"])
        store = f"{history}[{when}, {', '.join(grid.variables)}] = {field.at(grid.variables)};"
        return statement(f"over ({grid.ranges([(0, 0)] * len(self.axes))}) {{ {store} }}")

    def reduction(self, field):
        grid, value, kind = self.grid, field.at(self.grid.variables), self.random.randrange(4)
        ranges = grid.ranges(self.whole(field))
        if kind == 0:
            return statement(f"over ({ranges}) {{ {self.update(value, field.type)} }}")
        if kind == 1 and len(self.axes) > 1:
            first, rest = ranges.split(", ", 1)
            sums = self.parameter(f"sums_{field.name}", f"write {field.type}[{grid.symbols[0]} + 3]")
            return statement(f"over ({first}) {{ {sums}[{grid.variables[0]}] = sum({value} for {rest}); }}")
        fold = f"{self.random.choice(['sum', 'sum', 'sum' if field.type[0] == 'c' else 'max'])}({value} for {ranges})"
        if kind == 2:
            return statement(
                f"{self.parameter(f'folds_{field.name}', f'write {field.type}[T]')}[{self.step}] = {fold};"
            )
        return self.named(f"clamp(f32({real(fold, field.type)}) * 0.01, -1.0, 1.0)")

    def scalar(self, field):
        wavelet = self.parameter("w", "read f32[T]")
        return self.named(self.random.choice([f"{wavelet}[{self.step}]", f"sin(rate * f32({self.step}))"]))

    def named(self, value):
        self.scalars.append((f"s{len(self.scalars)}", "f32"))
        return Piece(f"let {self.scalars[-1][0]} = $;\n", (Piece(value, simplest="0.5"),))
