"""How a buffer of one element stands in for its value."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable
from math import prod
from numbers import Number
from typing import Any

import numpy as np

from krn.dsl.arithmetic import convert
from krn.dsl.types import BF16
from krn.runtime.arrays.halves import is_bf16, kind_of, widened
from krn.runtime.containers.base import Container
from krn.runtime.errors import UsageError, WrongTypeError

_COMPARABLE = (Number, np.generic, np.ndarray, list, tuple, Container)


class Valued(Container):
    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def numpy(self) -> Any: ...

    @property
    def size(self) -> int:
        return prod(self.shape)

    def item(self) -> Any:
        """The only element, as a Python number or a NumPy record."""
        if self.size != 1:
            raise UsageError(f"item: the buffer must have one element, but its shape is {self.shape}")
        data = self.numpy().reshape(())
        return data[()] if self.dtype.names else widened(data).item()

    def _value(self, use: str) -> Any:
        if self.size != 1:
            raise WrongTypeError(
                f"{use} needs a buffer of one element, but {self.label} has shape {self.shape}; use its .numpy()"
            )
        return self.item()

    def _number(self, use: str) -> Any:
        if self.dtype.names:
            raise WrongTypeError(f"{use} needs a number, but {self.label} holds structs; take a field of its .item()")
        return self._value(use)

    def __bool__(self) -> bool:
        return bool(self._number("bool()"))

    def __float__(self) -> float:
        return float(self._number("float()"))

    def __complex__(self) -> complex:
        return complex(self._number("complex()"))

    def __int__(self) -> int:
        return int(self._number("int()"))

    def _compare(self, compare: Callable[[Any, Any], Any], other: object) -> Any:
        if not isinstance(other, _COMPARABLE):
            return NotImplemented
        if (
            other is self
            and compare in (operator.eq, operator.ne)
            and (self.size != 1 or kind_of(self.dtype) not in "fc")
        ):
            return compare is operator.eq  # weak containers find their keys so, and only a NaN would say otherwise
        if is_bf16(self.dtype) and isinstance(other, float):
            other = convert(other, BF16)
        own, theirs = (each._compared() if isinstance(each, Valued) else each for each in (self, other))
        with np.errstate(over="ignore"):
            result = compare(own, theirs)
        return bool(result) if isinstance(result, np.bool_) else result

    def _compared(self) -> Any:
        """As in NumPy, an f32 that was set to 0.1 equals 0.1."""
        value = self._value("a comparison")
        return self.dtype.type(value) if self.dtype.kind in "fc" else value

    def __eq__(self, other: object) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> Any:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> Any:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> Any:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return self._compare(operator.ge, other)

    __hash__ = object.__hash__
