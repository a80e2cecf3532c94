"""The partial derivatives of the language's float operations, from a table of calculus. None is taken from krn."""

from math import copysign, cos, cosh, exp, hypot, log, nan, pi, sin, sinh, sqrt, tan
from math import pow as power


def _digamma(x):
    """The slope of `lgamma`, by reflection, recurrence and Stirling's series."""
    if x <= 0:
        return _digamma(1 - x) - pi / tan(pi * x)
    if x < 40:
        return _digamma(x + 1) - 1 / x
    return log(x) - 1 / (2 * x) - 1 / (12 * x**2) + 1 / (120 * x**4) - 1 / (252 * x**6) + 1 / (240 * x**8)


def _first_is_least(a, b):
    return a <= b or b != b


# For each operand, a function of all operands.
SLOPES = {
    "cast": (lambda x: 1,),
    "neg": (lambda x: -1,),
    "add": (lambda a, b: 1, lambda a, b: 1),
    "sub": (lambda a, b: 1, lambda a, b: -1),
    "mul": (lambda a, b: b, lambda a, b: a),
    "div": (lambda a, b: 1 / b, lambda a, b: -a / b**2),
    "abs": (lambda x: copysign(x != 0, x),),
    "min": (_first_is_least, lambda a, b: not _first_is_least(a, b)),
    "max": (lambda a, b: _first_is_least(-a, -b), lambda a, b: not _first_is_least(-a, -b)),
    "sqrt": (lambda x: power(x, -1 / 2) / 2,),
    "rsqrt": (lambda x: -power(x, -3 / 2) / 2,),
    "cbrt": (lambda x: power(abs(x), -2 / 3) / 3,),
    "pow": (lambda a, b: b * power(a, b - 1), lambda a, b: log(a) * power(a, b)),
    "hypot": (lambda a, b: a / hypot(a, b), lambda a, b: b / hypot(a, b)),
    "exp": (exp,),
    "exp2": (lambda x: log(2) * 2**x,),
    "expm1": (exp,),
    "log": (lambda x: exp(-log(x)),),
    "log2": (lambda x: exp(-log(x)) / log(2),),
    "log10": (lambda x: exp(-log(x)) / log(10),),
    "log1p": (lambda x: exp(-log(1 + x)),),
    "erf": (lambda x: 2 / sqrt(pi) * exp(-x * x),),
    "erfc": (lambda x: -2 / sqrt(pi) * exp(-x * x),),
    "lgamma": (_digamma,),
    "sin": (cos,),
    "cos": (lambda x: -sin(x),),
    "tan": (lambda x: cos(x) ** -2,),
    "asin": (lambda x: 1 / sqrt(1 - x * x),),
    "acos": (lambda x: -1 / sqrt(1 - x * x),),
    "atan": (lambda x: 1 / (1 + x * x),),
    "atan2": (lambda y, x: x / (x * x + y * y), lambda y, x: -y / (x * x + y * y)),
    "sinh": (cosh,),
    "cosh": (sinh,),
    "tanh": (lambda x: cosh(x) ** -2,),
}


def slope(op, number, operands):
    """By the operand of that number. It is NaN where there is none."""
    try:
        return float(SLOPES[op][number](*operands))
    except (ArithmeticError, ValueError):
        return nan
