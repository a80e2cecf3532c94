"""Planted faults, each with a clean look-alike."""

from support.planted import arithmetic, bounds, races, unwritten, windows

CASES = [*bounds.CASES, *windows.CASES, *arithmetic.CASES, *unwritten.CASES, *races.CASES]
