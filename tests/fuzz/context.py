"""What the generator knows while it writes one program.

A parameter's name says what `arguments.py` fills it with: `small`, `at`, `offsets` and `n` hold small whole numbers.
"""

from dataclasses import dataclass, field, replace

from fuzz.pieces import optional
from krn.dsl.types import BF16, BOOL, C64, C128, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Array, Struct

INTEGERS = (I8, I16, I32, I64, U8, U16, U32, U64)
HALVES = (F16, BF16)
FLOATS = (F32, F64, *HALVES)
COMPLEXES = (C64, C128)
DEFAULT = 3  # of each value parameter with `default` in its name
FEATURES = {  # Each program has some of them, with these odds. Those that lack many reach the special-case passes.
    "arrays": 0.35, "structs": 0.3, "functions": 0.4, "branches": 0.7, "loops": 0.55, "exits": 0.5, "folds": 0.5,
    "borders": 0.5, "windows": 0.25, "spans": 0.2, "reductions": 0.4, "atomics": 0.15, "stacks": 0.1, "groups": 0.15,
    "gathers": 0.5, "wraps": 0.35, "risks": 0.3, "races": 0.06, "inexact": 0.25, "builtins": 0.7, "values": 0.6,
    "triangles": 0.3, "complex": 0.2, "halves": 0.2,
}  # fmt: skip


@dataclass(frozen=True)
class Variable:
    name: str
    type: object
    mutable: bool = False
    affine: bool = False  # a small i64
    below: str | None = None  # It lies in 0..below.


@dataclass(frozen=True)
class Accessor:
    name: str
    element: object
    dims: tuple
    mode: str = "read"
    bordered: bool = False
    near: tuple | None = None  # With a window: an index for each axis, and how far from it the window reaches.
    own: tuple | None = None  # the only index that a work-item uses, where it is written


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple  # of variables and accessors
    result: object


@dataclass(frozen=True)
class Scope:
    variables: tuple = ()
    accessors: tuple = ()  # spans, local arrays and a function's parameters
    sizes: tuple = ()
    result: object = None
    in_function: bool = False
    in_loop: bool = False
    uniform: bool = True  # A barrier may stand here.
    pure: bool = False
    loops: int = 0

    def having(self, *variables, **changes):
        return replace(self, variables=self.variables + variables, **changes)


@dataclass
class Context:
    random: object
    features: frozenset
    scalars: tuple = ()
    structs: list = field(default_factory=list)
    functions: list = field(default_factory=list)
    definitions: list = field(default_factory=list)
    parameters: list = field(default_factory=list)
    accessors: list = field(default_factory=list)
    values: list = field(default_factory=list)
    axes: tuple = ()  # the domain's variables
    group: tuple = ()
    names: int = 0

    def chance(self, odds, feature=None):
        return (feature is None or feature in self.features) and self.random.random() < odds

    def pick(self, *options):
        return self.random.choice(options)

    def choose(self, *options):
        """Call one of `(weight, function)` or `(weight, function, feature)`, and others while they give None."""
        left = [option for option in options if option[0] and set(option[2:]) <= self.features]
        while left:
            (at,) = self.random.choices(range(len(left)), [option[0] for option in left])
            if (result := left.pop(at)[1]()) is not None:
                return result
        return None

    def reuse(self, known, odds=0.7):
        """One of `known`, with a taste for the latest. None says to make another."""
        if not known or not self.chance(odds if len(known) < 3 else 1):
            return None
        return known[-1] if self.chance(0.3) else self.pick(*known)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def scalar(self, among=None):
        return self.pick(*([type_ for type_ in self.scalars if not among or type_ in among] or among))

    def number(self):
        return self.scalar(INTEGERS + FLOATS)

    def type(self):
        if self.structs and self.chance(0.2):
            struct = self.pick(*self.structs)
            return Array(struct, (2,)) if self.chance(0.15, "arrays") else struct
        if self.chance(0.25, "arrays"):
            return Array(self.or_complex(self.scalar()), self.pick((2,), (3,), (3,), (4,), (2, 2), (5,)))
        return self.or_complex(self.scalar())

    def or_complex(self, type_):
        return self.pick(*COMPLEXES) if self.chance(0.5, "complex") else type_

    def struct_field(self):
        return self.type()

    def add_struct(self):
        struct = Struct(self.name("S"), tuple((f"m{k}", self.struct_field()) for k in range(self.random.randint(1, 4))))
        fields = ", ".join(f"{name}: {type_}" for name, type_ in struct.fields)
        self.definitions.append(optional(f"struct {struct} {{ {fields} }}\n"))
        self.structs.append(struct)

    def add_accessor(self, accessor, *clauses):
        dims = f"[{', '.join(accessor.dims)}]" if accessor.dims or accessor.mode == "push" else ""
        declaration = f"{accessor.name}: {accessor.mode} {accessor.element}{dims}" + "$" * len(clauses)
        self.parameters.append(optional(declaration + ",\n", *map(optional, clauses)))
        self.accessors.append(accessor)
        return accessor

    def value_parameter(self, type_, stem="p"):
        known = [value for value in self.values if value.type == type_ and value.name.startswith(stem)]
        if not (value := self.reuse(known)):
            has_default = type_ in INTEGERS + FLOATS + COMPLEXES and self.chance(0.2)
            self.values.append(value := Variable(self.name(stem + "_default" * has_default), type_))
            self.parameters.append(optional(f"{value.name}: {type_}{f' = {DEFAULT}' * has_default},\n"))
        return value.name


def new_context(random):
    features = frozenset(name for name, odds in FEATURES.items() if random.random() < odds)
    common = (F32, F32, F32, F64, F64, I32, I32, I64, BOOL, *INTEGERS, *HALVES * 12 * ("halves" in features))
    return Context(random, features, tuple(random.choices(common, k=random.choice((1, 1, 2, 3, 6)))))
