"""Launches that have come before, with as little Python as can be: shortcuts for calls, and tapes for recordings."""
