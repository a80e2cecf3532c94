"""The `Sizes` that a launch is scheduled for."""

from krn.compiler.program.launches import LaunchForm, dense_address
from krn.compiler.signature import Conditions, Variant


def sizes_of(signature, values):
    addresses = {own.name: dense_address(own) for own in signature.accessors}
    return LaunchForm(signature, Conditions(), Variant(), addresses, is_checked=True).sizes(values, {})
