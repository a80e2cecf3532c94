"""Random programs of floats, without races. Their fields stay bounded over many steps."""

import re
from dataclasses import replace
from functools import partial

from fuzz import generator
from fuzz.context import COMPLEXES, Accessor, Scope, Variable
from fuzz.gradients.statements import Writer
from fuzz.pieces import joined, optional, statement, text
from krn.dsl.types import BOOL, I32, I64

_GRID, _ROW = ("H", "W"), ("W",)
_AXES = {"H": "y", "W": "x"}
_DOMAINS = {
    _GRID: ["y in 0..H, x in 0..W"] * 5 + ["y in 1..H, x in 1..W - 1", "x in 0..W, y in 0..H"],
    _ROW: ["x in 0..W"] * 3 + ["x in 1..W"],
}
_TRIANGLES = ("y in 0..H, x in y..W", "y in 0..H, x in 0..min(y + 1, W)")
# Operands of one shape, with their dimensions in the kernel. `#` is a grid, and `@H` an index below H.
_OPERANDS = (
    (_GRID, ("#", "#", "#", "h[@3]")),
    (_GRID, ("#", "#")),
    (_GRID, ("#[1..H, ..]", "#[0..H - 1, ..]", "h[@3, 1..H]")),
    (_GRID, ("#[.., 1..W]", "#[.., 0..W - 1]")),
    (_GRID, ("#.reshaped(W, H)",)),
    (_ROW, ("#[@H]", "#[@H]", "w")),
    (_ROW, ("#[.., @W]", "h[@3, .., @W]")),
    (_ROW, ("#.reshaped(H * W)",)),
)


def _axes(dims):
    return [Variable(_AXES[dim], I64, affine=True, below=dim) for dim in dims]


class ProgramWriter(Writer):
    """A scope is that of a function, which makes no parameters. Its accessors are the program's buffers."""

    def source(self):
        c = self.c
        self.element = c.or_complex(c.number())
        self.steps = None  # the variable of the loop over them, inside it
        self.is_called = False
        body = f"struct Body {{ place: {self.element}[2], kind: i32, mass: {self.element} }}\n"
        c.definitions += [optional(body)] * ("structs" in c.features)
        generator.add_definitions(self)
        modes = {"u": "readwrite", "v": c.pick("readwrite", "buffer"), "c": "read", "w": "readwrite"}
        fields = [self.field(name, _ROW if name == "w" else _GRID, mode) for name, mode in modes.items()]
        scope = self.host_scope([accessor for accessor, _ in fields])
        before, scope = self.stages(scope, c.pick(0, 0, 1))
        body = joined("", [before, self.time_loop(scope) if c.chance(0.6) else self.stages(scope, c.pick(1, 2))[0]])
        body = joined("", [body, optional("$", self.stages(scope, c.pick(0, 0, 1))[0])])
        others = {
            "h": "readwrite T[3, H, W]", "past": "readwrite T[steps + 2, H, W]",
            "wave": "read T[steps + 1]", "trace": "write T[steps + 1, W]",
            "out": "write T[H, W]", "loss": "reduce(+) T", "result": "write T", "at": "read i32[W]", "rate": "T",
            "bodies": "readwrite Body[W]",
        }  # fmt: skip
        declared = {own.name: line for own, line in fields if "buffer" not in line}
        declared |= {name: f"{name}: {own.replace('T', str(self.element))}" for name, own in others.items()}
        used = {"u", *re.findall(r"\w+", str(body))}
        parameters = joined("", [optional(f"{line},\n") for name, line in declared.items() if name in used])
        temporaries = joined("", [statement(line) for _, line in fields if "buffer" in line])
        return text("$program k(\nsteps: i64,\n$) {\n$$}\n", joined("", c.definitions), parameters, temporaries, body)

    def field(self, name, dims, mode):
        """An accessor, and its declaration."""
        c = self.c
        border = self.border(len(dims), "fill(0.5)") if mode != "write" and c.chance(0.8, "borders") else ""
        shape = f"{self.element}[{', '.join(dims)}]{border}"
        line = f"buffer {name}: {shape};" if mode == "buffer" else f"{name}: {mode} {shape}"
        return Accessor(name, self.element, dims, mode.replace("buffer", "readwrite"), bool(border)), line

    def host_scope(self, fields):
        indices = [Accessor("at", I32, _ROW)] * ("gathers" in self.c.features)
        return Scope((Variable("rate", self.element),), (*indices, *fields), _GRID, in_function=True)

    def readable(self, scope, element, stem="a", row=()):
        """Without a taste for the latest."""
        accessors = self.c.random.sample(scope.accessors, len(scope.accessors))
        return super().readable(scope.having(accessors=tuple(accessors)), element, stem, row)

    def changing(self, scope, dims=None):
        return [own for own in scope.accessors if own.mode == "readwrite" and dims in (None, own.dims)]

    def below(self, scope, extent):
        counters = [own.name for own in scope.variables if own.affine]
        return f"({self.c.pick(*counters, *counters, 'steps', '1')} + {self.c.pick(0, 1)}) % {extent}"

    # The host's statements

    def stages(self, scope, count):
        done = []
        for _ in range(count):
            result = self.stage(scope)
            piece, scope = result if isinstance(result, tuple) else (result, scope)
            done.append(piece)
        return joined("", done), scope

    def stage(self, scope):
        c, is_shallow = self.c, scope.loops < 2 and scope.uniform
        return c.choose(
            (6, lambda: self.over(scope)),
            (4, lambda: self.launch(scope)),
            (2, lambda: self.sweep(scope), "rows"),
            (2, lambda: self.indirect(scope), "gathers"),
            (3, lambda: self.reduction(scope), "reductions"),
            (2, lambda: self.scalar(scope)),
            (2, lambda: self.integer(scope), "gathers"),
            (2, lambda: self.small_operands(scope), "values"),
            (not self.is_called and 4, lambda: self.particles(scope), "structs"),
            (1, lambda: self.swap(scope)),
            (1, lambda: self.temporary(scope)),
            (not self.is_called and 2, lambda: self.observe(scope)),
            (not self.is_called and is_shallow and 1.5, lambda: self.called(scope), "functions"),
            (is_shallow and 2, lambda: self.choice(scope), "branches"),
            (is_shallow and 1.5, lambda: self.short_loop(scope), "loops"),
            (1.5 if scope.in_loop else 0.2, lambda: self.leave(scope), "exits"),
        )

    def condition(self, scope):
        if self.c.chance(0.5):
            return text(f"{self.below(scope, self.c.pick(2, 3, 7))} {self.c.pick('==', '!=')} 1")
        value = self.value(scope, self.element, self.c.pick(0, 0, 1))
        return text(f"($){'.re' * (self.element in COMPLEXES)} < {self.c.pick('0.1', '0.7', '1.3')}", value)

    def leave(self, scope):
        jump = self.c.pick("return", *["break", "continue"] * 2 * scope.in_loop)
        return statement(f"if $ {{ {jump}; }}", self.condition(scope))

    def choice(self, scope):
        inner = scope.having(uniform=False)
        other = optional(" else {\n$}", self.stages(inner, 1)[0]) if self.c.chance(0.4) else ""
        return statement("if $ {\n$}$", self.condition(scope), self.stages(inner, 1)[0], other)

    def time_loop(self, scope):
        c, name = self.c, self.c.name("t")
        self.steps = name
        inner = scope.having(Variable(name, I64, affine=True), in_loop=True, loops=1)
        first, inner = self.stages(inner, c.pick(0, 1, 1, 2))
        turn = joined("", [first, self.step(inner), self.stages(inner, c.pick(0, 0, 1))[0]])
        self.steps = None
        if c.chance(0.25):
            test = optional(" && $", self.condition(scope)) if c.chance(0.7) else ""
            return statement(f"var {name} = 0;\nwhile {name} < steps$ {{\n{name} += 1;\n$}}", test, turn)
        bounds = c.pick("0..steps", "0..steps", "0..steps", "1..steps + 1", "steps..0 step -1", "0..steps step 2")
        loop = statement(f"for {name} in {bounds} {{\n$}}", turn)
        return statement("for _ in 0..2 {\n$}", loop) if c.chance(0.15, "loops") else loop

    def step(self, scope):
        """What carries the state from one turn to the next."""
        u, v = (own for own in scope.accessors if own.name in ("u", "v"))
        if self.c.chance(0.4, "rows"):
            return self.remembered(scope)
        if self.c.chance(0.3):
            return self.over(scope, u)
        return joined("", [self.over(scope, v, u), statement("swap(u, v);")])

    def short_loop(self, scope):
        c, name = self.c, self.c.name("t")
        from_data = ["i64(at[0]) % 4"] * 2 * ("gathers" in c.features)
        end = c.pick("2", "3", self.below(scope, 4), *from_data, *["steps"] * (not scope.loops))
        inner = scope.having(Variable(name, I64, affine=True), in_loop=True, loops=scope.loops + 1)
        return statement(f"for {name} in 0..{end} {{\n$}}", self.stages(inner, c.pick(1, 1, 2))[0])

    def swap(self, scope):
        return statement("swap($, $);", *[own.name for own in self.c.random.sample(self.changing(scope, _GRID), 2)])

    def temporary(self, scope):
        if self.c.chance(0.25):  # whose shape may change from turn to turn
            name, length = self.c.name("g"), f"1 + {self.below(scope, 'W')}"
            value = self.bounded(self.value(self.item_scope(scope, _ROW), self.element, 1), self.element)
            fill = f"buffer {name}: {self.element}[{length}];\nover (x in 0..{length}) {{ {name}[x] = $; }}"
            return statement(f"{fill}\nw[1] += 0.1 * sum({name}[x] * {name}[0] for x in 0..{length});", value)
        accessor, line = self.field(self.c.name("g"), self.c.pick(_GRID, _GRID, _ROW), "buffer")
        after = scope.having(accessors=(*scope.accessors, accessor))
        user = self.over(after, self.c.pick(*self.changing(scope, accessor.dims)), accessor)
        return statement(f"{line}\n$$", self.over(after, accessor), user), after

    def scalar(self, scope):
        c = self.c
        value = self.bounded(self.value(scope, self.element, c.pick(0, 1, 1)), self.element)
        places = [text(own.name) for own in scope.variables if own.mutable]
        if c.chance(0.5):
            place = c.pick(
                *places,
                *places,
                self.subscript(scope.having(), replace(c.pick(*self.changing(scope)), bordered=False), 0),
            )
            return statement(f"$ {c.pick('=', '+=', '*=')} $;", place, value)
        variable = Variable(c.name("s"), self.element, mutable=c.chance(0.6))
        return statement(f"{'var' if variable.mutable else 'let'} {variable.name} = $;", value), scope.having(variable)

    def integer(self, scope):
        """One that data decides, and a stage that may use it."""
        c, name = self.c, self.c.name("j")
        real = text(f"($){'.re' * (self.element in COMPLEXES)}", self.value(scope, self.element, 0))
        forms = "let # = i64(2.3 * tanh($));", "let # = argmax(abs(w[x]) * $ for x in 0..W);"
        declared = text(c.pick(*forms, "var # = 0;\nif $ > 0.2 { # += 1; }").replace("#", name), real)
        after = scope.having(Variable(name, I64, affine=True))
        return statement("$\n$", declared, c.pick(self.launch, self.over, self.short_loop)(after)), after

    def small_operands(self, scope):
        """Launches on variables, elements and `reduce` accessors."""
        c, name, type_ = self.c, self.c.name("stage"), self.element
        grid, row, column = c.pick(*self.changing(scope, _GRID)).name, self.below(scope, "H"), self.below(scope, "W")
        cells = [own.name for own in scope.variables if own.mutable and own.type == type_] + [
            f"{grid}[{row}, {column}]"
        ]
        op, cell = c.pick("+", "+", *["max"] * (type_ not in COMPLEXES)), c.pick(*cells)
        shape, place, target = c.pick(("", "to", cell), (f"[M]{self.border(1)}", "to[x - 1]", f"{grid}[.., {column}]"))
        first, declaration = self.field("a", _ROW, "read")
        inner = Scope((Variable("s", type_), *_axes(_ROW)), (first,), _ROW, in_function=True, loops=1)
        update = f"{place} += 0.1 * $;" if op == "+" else f"{place} = max({place}, $);"
        head = f"kernel {name}({declaration}, s: read {type_}, to: reduce({op}) {type_}{shape}) over (x in 0..W)"
        term = self.bounded(text("s * a[x] + $", self.value(inner, type_, 1)), type_)
        c.definitions.append(optional(f"{head} {{\n{update}\n}}\n", term))
        return statement(f"{name}(w, {c.pick('rate', '0.5 * rate', f'w[{column}]')}, {target});")

    def particles(self, scope):
        """Updates one part of each struct."""
        c, parts = self.c, ["bodies[x].mass", "bodies[x].place[0]", "bodies[x].place[1]"]
        inner = self.item_scope(scope, _ROW).having(*(Variable(own, self.element) for own in parts))
        body = self.stencil(inner, c.pick(*parts), True, lambda: text(c.pick(*parts)))
        use = c.pick("bodies[(x + 1) % W].mass * bodies[x].place[1]", "sum(bodies[x].place) * bodies[x].mass")
        return statement(f"over (x in 0..W) {{\n$}}\nover (x in 0..W) {{ u[0, x] += 0.1 * soft({use}); }}", body)

    def observe(self, scope):
        c, step = self.c, self.steps or "0"
        dims, store = c.pick(
            *[(_ROW, f"trace[{step}, x] = $;"), (_GRID, "loss += $ ** 2;")] * 2,
            (_GRID, "out[y, x] = $;"),
            ((), "result = $;"),
            ((), f"u[H / 2, W / 2] += wave[{step}] * (1.0 + 0.1 * $);"),
        )
        value = self.value(self.item_scope(scope, dims), self.element, c.pick(0, 1))
        return statement(f"over ({self.domain(dims)}) {{ {store} }}" if dims else store, value)

    def remembered(self, scope):
        """Fills a row of an array from its other rows, and uses some row."""
        c, t = self.c, self.steps
        name, new, rows = c.pick(
            *[("past", f"{t} + 1", (t, t, t, f"max({t} - 1, 0)", f"{t} / 2", "0"))] * 3,
            ("past", t, (f"{t} + 1", "steps + 1")),
            ("h", f"({t} + 1) % 3", (f"{t} % 3", f"({t} + 2) % 3")),
        )
        old = [Variable(f"{name}[{c.pick(*rows)}, y, {c.pick('x', '(x + 1) % W')}]", self.element) for _ in "ab"]
        inner = self.item_scope(scope, _GRID).having(*old)
        body = self.stencil(inner, f"{name}[{new}, y, x]", c.chance(0.3), lambda: text(old[0].name))
        fill = statement(f"over ({self.domain(_GRID)}) {{\n$}}", body)
        use = f"u[y, x] = 0.7 * u[y, x] + 0.3 * soft({name}[{c.pick(new, new, *rows)}, y, x]);"
        return joined("", c.random.sample([fill, statement(f"over (y in 0..H, x in 0..W) {{ {use} }}")], 2))

    def called(self, scope):
        c, name = self.c, self.c.name("inner")
        fields = [self.field(own, _ROW if own == "w" else _GRID, "readwrite") for own in "uvw"]
        inner, self.is_called = self.host_scope([accessor for accessor, _ in fields]).having(loops=1), True
        body = joined("", [self.stages(inner, 1)[0], self.swap(inner) if c.chance(0.5) else ""])
        self.is_called = False
        parameters = ", ".join(line for _, line in fields) + ", at: read i32[W]" * ("gathers" in c.features)
        c.definitions.append(
            optional(f"program {name}({parameters}, rate: {self.element}, steps: i64) {{\n$}}\n", body)
        )
        arrays = c.pick("u, v, w", "v, u, w", "h[0], h[2], w", "h[1], v, u[0]") + ", at" * ("gathers" in c.features)
        return statement(f"{name}({arrays}, $, {self.below(scope, 3)});", self.value(scope, self.element, 0))

    # Launches

    def item_scope(self, scope, dims, without=None):
        """In an `over` block that changes the buffer or variable named `without`."""
        variables = [replace(own, mutable=False) for own in scope.variables if own.name != without]
        accessors = tuple(own for own in scope.accessors if own.name != without)
        return Scope((*variables, *_axes(dims)), accessors, _GRID, in_function=True, loops=int(scope.loops > 0))

    def stencil(self, scope, element, may_read, load):
        """Statements that end in a store to a work-item's own element."""
        c, type_ = self.c, self.element
        if may_read and c.chance(0.5):
            scope = scope.having(Variable(element, type_))
        block, scope = self.block(scope, c.pick(0, 0, 0, 0, 1, 2, 3))

        def rest():
            if c.chance(0.25):  # a linear stage needs no values kept
                return text("0.5 * ($ - $)", load(), self.value(scope, type_, 0))
            return self.bounded(self.value(scope, type_, c.pick(1, 1, 2)), type_)

        updates = [f"{element} += 0.1 * $ - 0.1 * $;", f"{element} *= 0.9 + 0.02 * $ * $;"] * may_read
        template = c.pick(*[f"{element} = 0.8 * $ + 0.2 * $;"] * 3, *updates)
        store = statement(template, self.bounded(load(), type_) if "*=" in template else load(), rest())
        if c.chance(0.15, "branches"):
            store = statement("if $ {\n$}", self.value(scope, BOOL, 1), store)
        return joined("", [block, store])

    def domain(self, dims):
        return self.c.pick(*_TRIANGLES if dims == _GRID and self.c.chance(0.3, "triangles") else _DOMAINS[dims])

    def over(self, scope, target=None, source=None):
        target = target or self.c.pick(*self.changing(scope))
        element = f"{target.name}[{', '.join(map(_AXES.get, target.dims))}]"
        inner = self.item_scope(scope, target.dims, target.name)
        load = partial(self.subscript, inner, source, 1) if source else partial(self.value, inner, self.element, 0)
        body = self.stencil(inner, element, True, load)
        return statement(f"over ({self.domain(target.dims)}) {{\n$}}", body)

    def launch(self, scope):
        c, name = self.c, self.c.name("stage")
        dims, forms = c.pick(*_OPERANDS)
        forms = [own for own in forms if not (self.is_called and own.startswith("h["))]

        def operands(accessors):
            grids = [own.name for own in accessors if own.dims == _GRID]
            return [form.replace("#", grid) for form in forms for grid in grids]

        def root(operand):
            return re.match(r"\w+", operand)[0]

        target, mode = c.pick(*operands(self.changing(scope))), c.pick("write", "readwrite")
        sources = [c.pick(*[own for own in operands(scope.accessors) if root(own) != root(target)]) for _ in "ab"]
        (first, a), (second, b) = (self.field(own, dims, "read") for own in "ab")
        index, variables = ", ".join(map(_AXES.get, dims)), (Variable("s", self.element), *_axes(dims))
        inner = Scope(variables, (first, second), dims, in_function=True, loops=1)
        if "@" not in target and c.chance(0.2):  # one array twice, so each work-item keeps to its own element
            sources[1], inner = target, inner.having(Variable(f"b[{index}]", self.element), accessors=(first,))
        body = self.stencil(inner, f"to[{index}]", mode == "readwrite", partial(self.subscript, inner, first, 1))
        parameters = f"{a}, {b}, to: {mode} {self.element}[{', '.join(dims)}], s: {self.element}"
        head = f"kernel {name}({parameters}) over ({self.domain(dims)})"
        c.definitions.append(optional(head + " {\n$}\n", body))
        given = re.sub(r"@(\w)", lambda found: self.below(scope, found[1]), ", ".join([*sources, target]))
        return statement(f"{name}({given}, $);", self.value(scope, self.element, 0))

    def sweep(self, scope):
        """In place, with loads of other elements than the one that is stored."""
        c, name = self.c, self.c.pick(*self.changing(scope, _GRID)).name
        start, end, other = c.pick(
            ("over (y in 0..H) {\nfor x in 1..W {", "}\n}", "y, x - 1"),
            ("over (x in 0..W) {\nfor y in H - 2..-1 step -1 {", "}\n}", "y + 1, x"),
            ("over (y in 1..H, x in 0..W) {", "}", "0, x"),
            ("over (y in 0..H, x in 1..W) {\nif x % 2 == 1 {", "}\n}", "y, x - 1"),
        )
        inner = self.item_scope(scope, _GRID, name).having(Variable(f"{name}[{other}]", self.element), loops=2)
        value = self.bounded(text(f"{name}[{other}] * $", self.value(inner, self.element, 1)), self.element)
        return statement(f"{start}\n{name}[y, x] = 0.7 * {name}[y, x] + 0.3 * $;\n{end}", value)

    def indirect(self, scope):
        c, target = self.c, self.c.pick(*self.changing(scope))
        index = f"{self.below(scope, 'H')}, " * (target.dims == _GRID) + "i64(at[x]) % W"
        value = self.bounded(self.value(self.item_scope(scope, _ROW, target.name), self.element, 1), self.element)
        return statement(f"over (x in 0..W) {{ {target.name}[{index}] {c.pick('+', '-')}= 0.1 * $; }}", value)

    def reduction(self, scope):
        c, type_ = self.c, self.element
        op, total = (
            c.pick("+", "+", "*", *["min", "max"] * (type_ not in COMPLEXES)),
            Variable(c.name("s"), type_, True),
        )
        is_row = c.chance(0.4) and not (op == "*" and type_ in COMPLEXES)
        inner, place = self.item_scope(scope, _GRID, "w" * is_row), "w[x]" if is_row else total.name
        term = self.value(inner, type_, 1)
        term = text("1.0 + 0.1 * $", self.bounded(term, type_)) if op == "*" else text("0.125 * $", term)
        update = f"{place} {op}= $;" if op in "+*" else f"{place} = {op}({place}, $);"
        block = statement(f"over ({self.domain(_GRID)}) {{ {update} }}", term)
        if is_row:
            return block
        declared = f"var {total.name} = $;\n$w[0] = 0.5 * (w[0] + $);"
        return statement(declared, self.value(scope, type_, 0), block, self.bounded(total.name, type_)), scope.having(
            total
        )
