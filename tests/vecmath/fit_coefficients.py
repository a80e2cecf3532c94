"""Derives backends/cpu/vecmath/coefficients.py. Run it after changing a formula: python fit_coefficients.py"""

from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

import mpmath as mp

mp.mp.dps = 120
TARGET = Path(__file__).parents[2] / "backends" / "cpu" / "vecmath" / "coefficients.py"
PRECISION = {"f32": 24, "f64": 53}
EXPONENT_BITS = {"f32": 8, "f64": 11}
ERF_LIMIT = {"f32": 4.0, "f64": 6.0}  # from here on, erf rounds to 1
ERFC_LIMIT_AND_PIVOT = {"f32": (10.125, 2.0), "f64": (27.25, 4.0)}  # from the limit on, erfc rounds to 0
NODES = 160


@dataclass
class Fit:
    """A polynomial for `function` on `interval`. `weight` turns its error into the result's relative error."""

    function: object
    weight: object
    interval: tuple
    tolerance: float  # in units of 2^-precision


def fits(type_name):
    half_ln2, root2 = mp.ln(2) / 2 * 1.001, mp.sqrt(2)
    angles = (0, (mp.pi / 4 + 0.006) ** 2)  # the quadrant comes from a rounded 2/pi, so r may pass pi/4
    log_squares = (0, ((root2 - 1) / (root2 + 1)) ** 2 * 1.001)

    def odd(function, interval, tolerance):
        """function(x) = x + x^3 P(x^2)"""
        return Fit(
            lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
            interval,
            tolerance,
        )

    def exp_tail(r):
        return (mp.expm1(r) - r) / r**2

    def log_tail(z):
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z

    limit, pivot = ERFC_LIMIT_AND_PIVOT[type_name]

    def scaled_erfc(t):
        x = pivot * (1 + t) / (1 - t)
        return mp.erfc(x) * mp.exp(x * x) * (x + pivot)

    def stirling(z):
        x = 1 / mp.sqrt(z)
        return (mp.loggamma(x) - (x - 0.5) * mp.ln(x) + x - mp.ln(2 * mp.pi) / 2) * x

    half_digits = 2.0 ** (PRECISION[type_name] // 2 - 3)
    direct_log = Fit(lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f), (root2 / 2 - 1, root2 - 1), 0.2)
    return {
        "exp": Fit(exp_tail, lambda r: r**2 / mp.exp(r), (-half_ln2, half_ln2), 0.3),
        "expm1": Fit(exp_tail, lambda r: r**2 / mp.expm1(r), (-half_ln2, half_ln2), 0.1),
        "exp2": Fit(lambda r: (2**r - 1) / r, lambda r: r / (2**r - 1), (-0.5, 0.5), 0.6),
        "erf": Fit(
            lambda x: mp.log(mp.erfc(x), 2) / x,
            lambda x: x * mp.ln(2) * mp.erfc(x) / mp.erf(x),
            (0, ERF_LIMIT[type_name]),
            0.8,
        ),
        "erfc": Fit(scaled_erfc, lambda t: 1 / scaled_erfc(t), (-1, (limit - pivot) / (limit + pivot)), 1.2),
        "lgamma": Fit(lambda w: mp.loggamma(2 + w) / w, lambda w: 4, (-0.5, 0.5), 1),
        "stirling": Fit(stirling, mp.sqrt, (0, 1 / mp.mpf(3.5) ** 2), 0.4),
        "cbrt": Fit(lambda f: mp.cbrt(1 + f), lambda f: 1, (root2 / 2 - 1, root2 - 1), half_digits),
        "log": direct_log if type_name == "f32" else Fit(log_tail, lambda z: z / 2, log_squares, 0.2),
        "long_log": Fit(lambda z: (log_tail(z) - mp.mpf(2) / 3) / z, lambda z: z**2 / 2, log_squares, 0.001),
        "sin": odd(mp.sin, angles, 0.2),
        "cos": Fit(lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)), angles, 0.2),
        "asin": odd(mp.asin, (0, 0.25), 0.2),
        "atan": odd(mp.atan, (0, 1), 0.4),
    }


def rounded(value, precision):
    with mp.workprec(precision):
        return +value


def least_squares(powers, values, weights, fixed, count):
    """The best `count` coefficients that begin with `fixed`."""
    weighted = [[weight * power for weight, power in zip(weights, row, strict=True)] for row in powers[:count]]
    moments = [mp.fdot(weights, row) for row in powers[: 2 * count - 1]]
    free = range(len(fixed), count)
    right = [mp.fdot(weighted[i], values) - mp.fdot(fixed, moments[i:]) for i in free]
    return [*fixed, *mp.lu_solve(mp.matrix([[moments[i + j] for j in free] for i in free]), right)]


def solve(fit, precision):
    """The shortest polynomial within the tolerance.

    Lawson's reweighting takes least squares toward the least maximum error. Then the coefficients are rounded one by
    one, so that the later ones make up for the earlier ones' rounding.
    """
    low, high = fit.interval
    nodes = [low + (high - low) * (1 - mp.cospi(mp.mpf(2 * k + 1) / (2 * NODES))) / 2 for k in range(NODES)]
    values, scales = [fit.function(x) for x in nodes], [abs(fit.weight(x)) * 2**precision for x in nodes]
    powers = [[x**k for x in nodes] for k in range(64)]

    def errors(factors):
        return [abs(mp.polyval(factors[::-1], x) - y) * s for x, y, s in zip(nodes, values, scales, strict=True)]

    for count in range(2, 32):
        weights = [scale**2 for scale in scales]
        if max(errors(least_squares(powers, values, weights, [], count))) > 4 * fit.tolerance:
            continue
        for _ in range(12):
            misses = errors(least_squares(powers, values, weights, [], count))
            weights = [weight * miss for weight, miss in zip(weights, misses, strict=True)]
        factors = []
        for k in range(count):
            factors.append(rounded(least_squares(powers, values, weights, factors, count)[k], precision))
        if max(errors(factors)) <= fit.tolerance:
            return factors
    raise ValueError("no polynomial is close enough")


def parts(value, *precisions):
    result = []
    for precision in precisions:
        result.append(rounded(value - sum(result), precision))
    return result


def short_parts(value, type_name):
    """The first part times any exponent is exact. The second is positive, so an infinite exponent gives no NaN."""
    precision = PRECISION[type_name]
    unit = mp.mpf(2) ** (mp.floor(mp.log(value, 2)) + 1 - precision + EXPONENT_BITS[type_name])
    high = mp.floor(value / unit) * unit
    return [high, rounded(value - high, precision)]


def tables(type_name):
    precision = PRECISION[type_name]
    return {
        "ln2": short_parts(mp.ln(2), type_name),
        "log10_2": short_parts(mp.log10(2), type_name),
        "log2_e": parts(1 / mp.ln(2), precision, precision),
        "log10_e": parts(1 / mp.ln(10), precision, precision),
        "two_thirds": parts(mp.mpf(2) / 3, precision, precision),
        "half_pi": parts(mp.pi / 2, precision, precision, precision),
        "erf_limit": [ERF_LIMIT[type_name]],
        "erfc_limit_and_pivot": ERFC_LIMIT_AND_PIVOT[type_name],
        **{name: solve(fit, precision) for name, fit in fits(type_name).items()},
    }


def wrapped(items, indent):
    return fill(" ".join(f"{item}," for item in items), 120, initial_indent=indent, subsequent_indent=indent)


def main():
    lines = ['"""Written by tests/vecmath/fit_coefficients.py, which says what each polynomial stands for."""', ""]
    lines += ["# fmt: off", "TABLES: dict[str, dict[str, tuple[float, ...]]] = {"]
    for type_name in PRECISION:
        lines.append(f'    "{type_name}": {{')
        for name, values in tables(type_name).items():
            lines += [f'        "{name}": (', wrapped(map(float, values), " " * 12), "        ),"]
        lines.append("    },")
    with mp.workprec(1400):
        digits = [f"0x{int(mp.ldexp(2 / mp.pi, 32 * k)) % 2**32:08X}" for k in range(1, 38)]
    lines += ["}", "", "# The digits of 2/pi after the point, in base 2^32.", "TWO_OVER_PI = ("]
    lines += [wrapped(digits, " " * 4), ")", "# fmt: on", ""]
    TARGET.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
