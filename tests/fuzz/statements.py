"""Random statements. Unless a program has the feature `races`, its result does not depend on the work-items' order."""

from fuzz.context import COMPLEXES, FLOATS, HALVES, INTEGERS, Accessor, Variable
from fuzz.expressions import Expressions
from fuzz.pieces import joined, optional, statement, text
from fuzz.values import element_of
from krn.dsl.types import BOOL, F32, F64, I32, I64, U8, U32, U64, Array, Struct

_WIDE_INTEGERS = (I32, I64, U32, U64)


class Statements(Expressions):
    def depth(self):
        return self.c.pick(0, 1, 1, 2, 2, 3)

    def block(self, scope, size):
        """Some statements, and the scope after them."""
        done = []
        while size > 0:
            inner = self.c.random.randrange(size)
            result = self.statement(scope, inner)
            piece, scope = result if isinstance(result, tuple) else (result, scope)
            done.append(piece)
            size -= max(1, str(piece).count(";"))
        return joined("", done), scope

    def body(self, scope, size):
        block, inner = self.block(scope, max(1, size))
        return text("$$", block, self.observed(inner, inner.variables[len(scope.variables) :][-1:]))

    def observed(self, scope, variables):
        """Stores, so that what was computed counts."""
        if scope.in_function:
            return ""
        return joined("", [statement("$ = $;", self.output(scope, each.type), each.name) for each in variables])

    def statement(self, scope, size):
        """A piece, with the next scope if it declares something."""
        c, in_kernel = self.c, not scope.in_function
        return c.choose(
            (5, lambda: self.declare(scope)),
            (1, lambda: self.declare_index(scope)),
            (0.7, lambda: self.declare_inferred(scope)),
            (1, lambda: self.declare_several(scope), "functions"),
            (4, lambda: self.assign(scope)),
            (in_kernel and 3, lambda: self.store(scope)),
            (size and 4, lambda: self.branch(scope, size), "branches"),
            (size and 1, lambda: self.guarded_use(scope, size), "branches"),
            (size and scope.loops < 2 and 4, lambda: self.loop(scope, size), "loops"),
            (2 if scope.in_loop else 0.7, lambda: self.exit(scope), "exits"),
            (1, lambda: self.invoke(scope)),
            (1.5, lambda: self.declare_span(scope), "spans"),
            (0.3, lambda: statement("assert($);", self.value(scope, BOOL, 1)), "risks"),
            (in_kernel and 4, lambda: self.contribute(scope), "reductions"),
            (in_kernel and 3, lambda: self.atomic(scope), "atomics"),
            (in_kernel and 3, lambda: self.push(scope), "stacks"),
            (in_kernel and 2, lambda: self.scatter(scope), "races"),
            (in_kernel and 3, lambda: self.store_inexact(scope), "inexact"),
            (in_kernel and not scope.loops and 0.5, lambda: self.sparse_row(scope), "windows"),
            (in_kernel and c.group and scope.uniform and 8, lambda: self.cooperate(scope, size)),
        )

    def declare(self, scope):
        c = self.c
        variable = Variable(c.name("v"), c.type(), mutable=c.chance(0.6))
        if variable.mutable and c.chance(0.15):
            return statement(f"var {variable.name}: {variable.type};"), scope.having(variable)
        value = self.value(scope, variable.type, self.depth())
        return statement(f"{'var' if variable.mutable else 'let'} {variable.name} = $;", value), scope.having(variable)

    def declare_inferred(self, scope):
        """Only a type that an i64 cannot hold is sure to be taken."""
        variable = Variable(self.c.name("v"), self.c.scalar((*FLOATS, U64)), mutable=True)
        update = self.update(scope, text(variable.name), variable.type)
        template = f"var {variable.name} = 1;\n{variable.name} += {variable.type}(0);\n$"
        return statement(template, update), scope.having(variable)

    def declare_several(self, scope):
        mutable = self.c.chance(0.5)
        first, second = (Variable(self.c.name("v"), self.c.type(), mutable) for _ in "ab")
        given = [self.value(scope, each.type, self.depth()) for each in (second, first)]
        template = f"{'var' if mutable else 'let'} ({first.name}, {second.name}) = traded($, $);"
        if mutable and first.type == second.type:
            template += f"\n({first.name}, {second.name}) = ({second.name}, {first.name});"
        return statement(template, *given), scope.having(first, second)

    def declare_index(self, scope):
        variable = Variable(self.c.name("j"), I64, mutable=self.c.chance(0.3), affine=True)
        keyword = "var" if variable.mutable else "let"
        return statement(f"{keyword} {variable.name} = $;", self.affine(scope)), scope.having(variable)

    def declare_span(self, scope):
        accessor = self.readable(scope, element_of(self.c.type()))
        if not accessor or accessor.own is not None or accessor.near or not accessor.dims:
            return None
        name = self.c.name("span")
        spans = (*scope.accessors, Accessor(name, accessor.element, (f"len({name})",)))
        after = scope.having(accessors=spans, sizes=(*scope.sizes, f"len({name})"))
        return statement(f"let {name} = $;", self.span(scope, accessor)), after

    def update(self, scope, place, type_, may_read=True):
        element = element_of(type_)
        ops = "+-*&|^" if element in INTEGERS else "+-" if element in FLOATS else "&|^" if element == BOOL else ""
        ops = "+-" if element in COMPLEXES else ops
        op = self.c.pick(*ops) if ops and may_read and self.c.chance(0.6) else ""
        return statement(f"$ {op}= $;", place, self.value(scope, type_, self.depth()))

    def inner_type(self, type_):
        while isinstance(type_, Array | Struct) and self.c.chance(0.6):
            type_ = type_.indexed(1) if isinstance(type_, Array) else self.c.pick(*type_.fields)[1]
        return type_

    def assign(self, scope):
        if not (variable := self.c.reuse([each for each in scope.variables if each.mutable], 1)):
            return None
        if variable.affine:
            return statement(self.c.pick("$ = $;", "$ += $ % 3;"), variable.name, self.affine(scope))
        type_ = self.inner_type(variable.type)
        return self.update(scope, self.part(scope, text(variable.name), variable.type, type_, 1), type_)

    def own_accessor(self, stem, element, row, mode):
        """One in which each work-item has elements of its own."""
        c = self.c
        known = [a for a in c.accessors if a.name.startswith(stem) and a.element == element and a.mode == mode]
        if accessor := c.reuse([a for a in known if a.dims[len(a.own) :] == row], 0.4):
            return accessor
        layouts = [("#", "$")] * 12 + [("#", "# - 1 - $"), ("# + 3", "$ + 2"), ("2 * #", "2 * $ + 1")]
        axes = [
            tuple(form.replace("#", axis.below).replace("$", axis.name) for form in c.pick(*layouts)) for axis in c.axes
        ]
        if len(axes) == 2 and c.chance(0.2):
            (rows, y), (columns, x) = axes
            axes = c.pick(axes[::-1], [(f"({rows}) * ({columns})", f"({y}) * ({columns}) + {x}")])
        dims, own = tuple(dim for dim, _ in axes), tuple(index for _, index in axes)
        window = own and own == tuple(axis.name for axis in c.axes) and c.chance(0.3, "windows")
        return c.add_accessor(
            Accessor(c.name(stem), element, dims + row, mode, own=own), *[" @ one_to_one"] * bool(window)
        )

    def output(self, scope, type_, mode="write", stem="out"):
        row = tuple(map(str, getattr(type_, "shape", ())))
        accessor = self.own_accessor(stem, element_of(type_), row, mode)
        return self.subscript(scope, accessor, 0, len(accessor.own))

    def store(self, scope):
        whole, mode = self.c.type(), self.c.pick("write", "write", "readwrite")
        type_ = self.inner_type(whole)
        place = self.part(scope, self.output(scope, whole, mode), whole, type_, 1)
        return self.update(scope, place, type_, mode == "readwrite")

    def store_inexact(self, scope):
        type_ = self.c.or_complex(self.c.scalar(FLOATS))
        return statement("$ = $;", self.output(scope, type_, stem="loose"), self.inexact(scope, type_, 3))

    def scatter(self, scope):
        c = self.c
        dims = c.pick(("M",), tuple(axis.below for axis in c.axes) or ("M",))
        accessor = c.add_accessor(Accessor(c.name("scattered"), c.number(), dims, "write"))
        return statement("$ = $;", self.subscript(scope, accessor, 2), self.value(scope, accessor.element, 1))

    def branch(self, scope, size):
        inner, arms = scope.having(uniform=False), self.c.pick(1, 1, 1, 2, 2, 3)
        parts = [text("if $ {\n$}", self.value(scope, BOOL, self.depth()), self.body(inner, size // arms))]
        for left in reversed(range(arms - 1)):
            test = text("if $ ", self.value(scope, BOOL, 1)) if left or self.c.chance(0.3) else ""
            parts.append(optional(" else ${\n$}", test, self.body(inner, size // arms)))
        return statement("$", joined("", parts))

    def guarded_use(self, scope, size):
        variable = Variable(self.c.name("v"), element_of(self.c.type()))
        if not (found := self.guarded(scope, variable.type, 2)):
            return None
        if not scope.in_function and not self.c.group and self.c.chance(0.4, "exits"):
            return statement(f"if !($) {{ return; }}\nlet {variable.name} = $;", *found), scope.having(variable)
        inner = scope.having(variable, uniform=False)
        rest = self.observed(inner, [variable]), self.body(inner, size - 1)
        return statement(f"if $ {{\nlet {variable.name} = $;\n$$}}", *found, *rest)

    def loop(self, scope, size):
        c = self.c
        if c.chance(0.7):
            bounds, inner = self.ranges(scope, 1)
            return statement("for $ {\n$}", bounds, self.body(inner.having(in_loop=True), size))
        trips = Variable(c.name("trips"), I64, affine=True)
        inner = scope.having(trips, loops=scope.loops + 1, uniform=False, in_loop=True)
        limit = c.pick(text("3"), text("$ % 5", self.affine(scope, 1)))
        test = optional(" && $", self.value(inner, BOOL, 1))
        template = f"var {trips.name} = 0;\nwhile {trips.name} < $$ {{\n{trips.name} += 1;\n$}}"
        return statement(template, limit, test, self.body(inner, size)), scope.having(trips)

    def exit(self, scope):
        jumps = ["break", "continue"] * 2 * scope.in_loop
        if scope.result:
            jumps.append(text("return $", self.value(scope, scope.result, 1)))
        elif scope.in_function or not self.c.group:
            jumps.append("return")
        return statement("if $ { $; }", self.value(scope, BOOL, 1), self.c.pick(*jumps)) if jumps else None

    def invoke(self, scope):
        call = self.call(scope, None, 1)
        return call and statement("$;", call)

    def shared_target(self, scope, mode, element, stem):
        c = self.c
        known = [a for a in c.accessors if (a.mode, a.element) == (mode, element) and a.name.startswith(stem)]
        dims = c.pick((), (), ("M",), ("4",), ("300",), ("3", "M"), tuple(axis.below for axis in c.axes[:1]))
        borders = [self.border(len(dims))] if dims and mode != "atomic" and c.chance(0.6, "borders") else []
        accessor = c.reuse(known) or c.add_accessor(
            Accessor(c.name(stem), element, dims, mode, bool(borders)), *borders
        )
        return self.subscript(scope, accessor, 2)

    def contribute(self, scope):
        c, type_ = self.c, self.c.scalar()
        if c.chance(0.1):
            return self.contribute_by_function(scope)
        op = c.pick(*"&|^") if type_ == BOOL else c.pick("+", "+", "+", "min", "max", "*", *"&|^" * type_.is_integer)
        if (type_ := c.or_complex(type_)) in COMPLEXES:
            op = "+"
            if c.chance(0.2):
                product = c.add_accessor(Accessor(c.name("small_product"), type_, (), "reduce(*)"))
                return statement(f"{product.name} *= $;", self.term(scope, type_, "*", 2))
        rounds = type_ in HALVES and op == "+"  # at each update of a `readwrite` element
        place = self.scattered_target(scope, type_, op) if c.chance(0.35) and not rounds else None
        place, term = (
            place or self.shared_target(scope, f"reduce({op})", type_, "small"),
            self.term(scope, type_, op, 2),
        )
        if op in ("min", "max"):
            return statement(f"$ = {op}($, $ + 0);", place, place, term)
        return statement(f"$ {c.pick(op, op.replace('+', '-'))}= $;", place, term)

    def scattered_target(self, scope, element, op):
        """A `readwrite` element that others may update too, with the same operator."""
        c, stem = self.c, f"small_updated_{'_'.join(map(str, op.encode()))}_"
        known = [a for a in c.accessors if a.element == element and a.name.startswith(stem)]
        dims = c.pick(("M",), ("M",), ("300",), ("3", "M"))
        return self.subscript(
            scope, c.reuse(known) or c.add_accessor(Accessor(c.name(stem), element, dims, "readwrite")), 2
        )

    def contribute_by_function(self, scope):
        name = self.c.name("tally")
        self.c.add_accessor(Accessor(name, "Tally", (), "reduce(merged, Tally(0, 0))"))
        return statement(f"{name} = merged({name}, Tally($, $));", *[self.value(scope, t, 1) for t in (U32, U8)])

    def atomic(self, scope):
        c = self.c
        type_ = c.scalar((*_WIDE_INTEGERS, F32, F64))
        op = c.pick("add", "min", "max", *("and", "or", "xor") * type_.is_integer)
        if c.chance(0.6):
            place = self.shared_target(scope, "atomic", type_, f"small_{op}")
            return statement(f"atomic_{op}($, $ + 0);", place, self.term(scope, type_, op, 1))
        op = c.pick(op, "exchange", "load", "cas" if type_.is_integer else op)
        place = self.subscript(scope, self.own_accessor("small_own", type_, (), "atomic"), 0)
        operands = [text("$ + 0", self.term(scope, type_, "add", 1)) for _ in range({"load": 0, "cas": 2}.get(op, 1))]
        old = Variable(c.name("v"), type_)
        return statement(f"let {old.name} = atomic_{op}($);", joined(", ", [place, *operands])), scope.having(old)

    def push(self, scope):
        c, element = self.c, element_of(self.c.type())
        known = [a for a in c.accessors if (a.mode, a.element) == ("push", element)]
        stack = (c.reuse(known) or c.add_accessor(Accessor(c.name("stack"), element, (), "push"))).name
        if c.chance(0.6):
            return statement(f"{stack}.push($);", self.value(scope, element, 1))
        slots = c.name("slots")
        template = f"let {slots} = {stack}.alloc($ % 3);\nif len({slots}) > 0 {{ {slots}[len({slots}) - 1] = $; }}"
        return statement(template, self.affine(scope, 1), self.value(scope, element, 1))

    def sparse_row(self, scope):
        c = self.c
        if not c.axes:
            return None
        axis, total = c.axes[0], Variable(c.name("v"), c.scalar(INTEGERS))
        offsets = c.add_accessor(Accessor(c.name("offsets"), c.pick(I32, I64, U32), (f"{axis.below} + 1",))).name
        bounds, entries = f"{offsets}[{axis.name}]..{offsets}[{axis.name} + 1]", c.name("entries")
        c.parameters.append(optional(f"{entries}: read {total.type}[M]$,\n", optional(f" @ [{bounds}]")))
        slip = " + 1" if c.chance(0.3, "risks") else ""
        return statement(f"let {total.name} = sum({entries}[e{slip}] for e in {bounds});"), scope.having(total)

    def cooperate(self, scope, size):
        c = self.c
        return c.choose(
            (3, lambda: self.collective(scope)),
            (3, lambda: self.share(scope)),
            (size and scope.loops < 2 and 2, lambda: self.uniform_control(scope, size)),
        )

    def collective(self, scope):
        variable, op = Variable(self.c.name("v"), self.c.number()), self.c.pick("sum", "min", "max", "scan")
        if op in ("sum", "scan"):
            variable = Variable(variable.name, self.c.or_complex(variable.type))
        term = self.term(scope, variable.type, op, 1)
        return statement(f"let {variable.name} = group_{op}($) + 0;", term), scope.having(variable)

    def share(self, scope):
        """Each work-item fills its slot of a local array between barriers, after which any may read all of it."""
        c = self.c
        tile = Accessor(c.name("tile"), element_of(c.type()), tuple(map(str, c.group)))
        declared, more = f"local {tile.name}: {tile.element}[{', '.join(tile.dims)}];\n", ""
        if c.chance(0.3):
            declared = declared.replace("];", " + K];")
        if old := c.reuse([each for each in scope.accessors if each.name.startswith("tile")], 0.5):
            tile, declared = old, ""
        value, slot = c.name("v"), ", ".join(f"local_id({axis})" for axis in range(len(c.group)))
        if tile.element in _WIDE_INTEGERS and c.chance(0.5):
            target = self.subscript(scope.having(accessors=()), tile, 0)
            more = optional(f"atomic_{c.pick('add', 'max', 'xor')}($, {value});\nbarrier();\n", target)
        barrier = optional("barrier();\n") if not c.chance(0.5, "races") else ""
        template = f"{declared}let {value} = $;\nbarrier();\n{tile.name}[{slot}] = {value};\n$$"
        after = scope.having(accessors=(*scope.accessors, tile))
        seen = Variable(c.name("v"), tile.element)
        parts = self.value(scope, tile.element, 1), barrier, more, self.subscript(after, tile, 1)
        return statement(f"{template}let {seen.name} = $;", *parts), after.having(seen)

    def uniform_control(self, scope, size):
        c = self.c
        bound = c.pick("2", "K % 3", "group_id(0) % 3", text("group_max($ % 3)", self.affine(scope, 1)))
        if c.chance(0.3):
            return statement("if $ > 0 {\n$}", bound, self.body(scope, size))
        trip = Variable(c.name("k"), I64, affine=True, below="2")
        inner = scope.having(trip, loops=scope.loops + 1)
        leave = (
            optional(f"if {trip.name} == K % 2 {{ {c.pick('break', 'continue')}; }}\n")
            if c.chance(0.3, "exits")
            else ""
        )
        return statement(f"for {trip.name} in 0..$ {{\n$$}}", bound, leave, self.body(inner, size))
