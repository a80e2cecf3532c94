"""Products of short integers on the CPU's dot-product instructions."""

from dataclasses import replace

import pytest

import krn
from krn.backends.cpu import native
from krn.backends.cpu.emit import emit
from krn.backends.cpu.llvm import dots as instructions
from krn.backends.cpu.lowering import dots
from krn.backends.cpu.policy import choose
from krn.backends.cpu.target import host_target
from krn.backends.export.processors import PROCESSORS
from krn.compiler.signature import Sizes, Variant
from krn.dsl.types import I8, U8
from support.products import SOURCE, arguments, assert_same_bits, launched, parsed, unscheduled

SIGNS = [f"by_rows M=29 N=70 K=1101 T={first} U={second} S=i32" for first in ("i8", "u8") for second in ("i8", "u8")]
CASES = [
    "plain M=131 N=259 K=1101 T=i8 S=i32",
    "by_columns M=37 N=80 K=151 T=u8 S=u32",
    "by_rows M=29 N=70 K=77 T=i16 U=u8 S=i32",
    "upper M=131 T=i8 S=i32",
    "channels_last B=2 H=5 W=7 C=18 F=40 T=i8 S=i32",
    "channels_first B=2 H=9 W=11 C=5 F=20 T=i8 S=i32",
]


def compare(line):
    given = arguments(line)
    found, steps = launched(line, given, "cpu")
    assert "tensorize" in [step[0] for step in steps]
    assert_same_bits(found, launched(line, given, "cpu", unscheduled)[0])


@pytest.mark.parametrize("line", CASES)
def test_on_this_processor(line):
    if not dots.dots_of(host_target()):
        pytest.skip("this processor has no dot products")
    compare(line)


def in_plain_arithmetic(lanes, name, count, total, *words):
    """What the manuals say that the instructions for bytes do."""
    out, wide, sums = lanes.out, f"<{4 * count} x i32>", f"<{count} x i32>"
    types = next(pair for pair, own in dots.DOTS.items() if own == name)
    a, b = (
        out.value(f"{'s' if type_.is_signed else 'z'}ext <{4 * count} x i8> {own} to {wide}")
        for type_, word in zip(types, words, strict=True)
        for own in [out.value(f"bitcast {sums} {word} to <{4 * count} x i8>")]
    )
    products = out.value(f"mul {wide} {a}, {b}")
    for first in range(4):
        total = out.value(f"add {sums} {total}, {lanes.shuffle(wide, products, 'poison', range(first, 4 * count, 4))}")
    return total


@pytest.mark.parametrize(
    ("pairs", "line"),
    [*(([(U8, I8)], line) for line in (SIGNS[0], SIGNS[3], CASES[0])), ([(I8, I8), (U8, U8)], SIGNS[1])],
)
def test_signs_that_an_instruction_lacks(pairs, line, monkeypatch, tmp_path):
    monkeypatch.setenv("KRN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dots, "dots_of", lambda _: pairs)
    monkeypatch.setattr(instructions, "_in_register", in_plain_arithmetic)
    compare(line)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (PROCESSORS["sapphirerapids"], "vpdpbusd"),
        (replace(PROCESSORS["alderlake"], features=PROCESSORS["alderlake"].features + ",+avxvnni"), "vpdpbusd"),
        (PROCESSORS["x86-64"], "pmaddwd"),
        (PROCESSORS["neoverse-n1"], "sdot"),
    ],
)
def test_each_processor_gets_its_instruction(target, instruction):
    kernel = krn.load(SOURCE).plain.specialize(T="i8", S="i32").instance.build(Variant(small=True))[0]
    with native.llvm.create_context() as context, native._parsed(emit(kernel, target), context, target, True) as module:
        assert instruction in native._machine(target).emit_assembly(module)


@pytest.mark.parametrize(
    ("line", "processor", "reason"),
    [
        ("plain T=i8 S=i64", "x86-64-v3", "they add integers in 32 bits, and its sum has 64"),
        ("plain T=u16 S=i32", "x86-64-v3", "a factor may not fit in 16 bits"),
        ("plain T=i8 S=i32", "cortex-a72", "this processor has none"),
    ],
)
def test_a_note_says_why_not(line, processor, reason):
    name, types = parsed(line)
    kernel = krn.load(SOURCE)[name].specialize(**types).instance.build(Variant(small=True))[0]
    notes = choose(kernel, Sizes(), PROCESSORS[processor]).notes
    assert notes == [f"the product over k uses no dot-product instructions: {reason}"]
