"""The inverse trigonometric functions."""

from __future__ import annotations

import math

from krn.backends.cpu.vecmath.floats import has_sign, polynomial
from krn.backends.cpu.vecmath.script import Term, fma, select


def _reduced_asin(x: Term) -> tuple[Term, Term]:
    """Whether |x| passes 1/2, and then half of acos |x|; otherwise asin |x|."""
    size = abs(x)
    outer = size > 0.5
    square = select(outer, fma(size, -0.5, 0.5), x * x)
    root = select(outer, square.apply("sqrt"), size)
    return outer, fma(polynomial("asin", square), square * root, root)


def asin(x: Term) -> Term:
    outer, angle = _reduced_asin(x)
    return select(outer, fma(angle, -2.0, math.pi / 2), angle).apply("copysign", x)


def acos(x: Term) -> Term:
    outer, angle = _reduced_asin(x)
    near_the_ends = select(x < 0.0, fma(angle, -2.0, math.pi), angle * 2.0)
    return select(outer, near_the_ends, math.pi / 2 - angle.apply("copysign", x))


def _first_quadrant(rise: Term, run: Term) -> Term:
    """atan(rise / run) for operands without a sign. Equal ones give pi/4, even if they are infinite."""
    steep = rise > run
    ratio = select(steep, run, rise) / select(steep, rise, run)
    square = ratio * ratio
    angle = fma(polynomial("atan", square), square * ratio, ratio)
    return select(rise.equals(run), math.pi / 4, select(steep, math.pi / 2 - angle, angle))


def atan(x: Term) -> Term:
    return _first_quadrant(abs(x), x.like(1.0)).apply("copysign", x)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    angle = select((rise + run).equals(0.0), 0.0, _first_quadrant(rise, run))
    return select(has_sign(x), math.pi - angle, angle).apply("copysign", y)
