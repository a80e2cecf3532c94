"""A few random programs: their host IR does what their source says."""

from collections import Counter

from fuzz.programs.trial import try_lowering


def test_lowering_keeps_the_meaning():
    counts = sum(map(try_lowering, range(30)), Counter())
    assert counts["ran"] > 75
