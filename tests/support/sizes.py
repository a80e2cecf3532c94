"""The `Sizes` that a launch is scheduled for."""

from krn.compiler.program.launches import LaunchForm
from krn.compiler.signature import Conditions, Variant


def sizes_of(signature, values):
    return LaunchForm(signature, Conditions(), Variant(), {}, is_checked=True).sizes(values, {})
