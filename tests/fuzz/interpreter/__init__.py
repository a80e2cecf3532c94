"""Runs a typed kernel one work-item at a time, as the language defines it. It uses nothing of the compiler."""

from fuzz.interpreter.kernels import evaluate, run, work_items
from fuzz.interpreter.state import Launch, TooLongError
from fuzz.interpreter.statements import Item

__all__ = ["Item", "Launch", "TooLongError", "evaluate", "run", "work_items"]
