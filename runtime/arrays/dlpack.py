"""Reads and writes DLPack capsules, without a C extension."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape
from krn.dsl.arithmetic import wrap
from krn.dsl.layout import dtype_of
from krn.dsl.types import BF16, I64
from krn.runtime.arrays.halves import is_bf16
from krn.runtime.arrays.host import Array, as_raw, dense_strides
from krn.runtime.arrays.values import MismatchError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType
LEGACY_STREAM = 1  # how DLPack and the CUDA array interface spell CUDA's default stream
NO_STREAM = -1  # asks the producer to order nothing
OPENCL_BASE = 1 << 12
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # DLDataTypeCode
_BFLOAT = 4
_READ_ONLY, _IS_COPIED = 1, 2
_MUTABLE_LIBRARIES = {"numpy", "torch", "cupy", "paddle", "warp"}  # which share no read-only array without saying so


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Strided:
    """An array in any memory."""

    address: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype[Any]
    writable: bool
    owner: object
    memory: Any = None  # an OpenCL buffer, whose first byte then has the address OPENCL_BASE

    def as_numpy(self) -> Array:
        """If the address is a device's, the result must only be handed on."""
        interface = {
            "version": 3,
            "data": (self.address or 1, not self.writable),  # an empty array may have no address
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)


def _contents(capsule: object) -> tuple[_Tensor, int | None]:
    """The tensor, and its flags if it is new enough to have them."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), None
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned.flags


def consume(producer: Any, **options: object) -> Strided:
    """The capsule is left unclaimed, so that its own destructor releases the memory."""
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # from before DLPack 1.0
        capsule = producer.__dlpack__(**options)
    tensor, flags = _contents(capsule)
    holds_bf16 = (tensor.code, tensor.bits) == (_BFLOAT, 16)
    if not (holds_bf16 or tensor.code in _KINDS) or tensor.lanes != 1 or tensor.bits % 8:
        raise MismatchError(f"krn has no type for {getattr(producer, 'dtype', 'these elements')}")
    dtype = dtype_of(BF16) if holds_bf16 else np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    if not tensor.data and 0 not in shape:
        raise MismatchError(f"this {type(producer).__name__} has no memory")
    # CuPy divides a negative stride by the element's size as if it were unsigned.
    steps = tuple(wrap(stride * dtype.itemsize, I64) for stride in strides)
    return Strided(address, shape, steps, dtype, _is_writable(producer, address, flags), capsule)


def _is_writable(producer: Any, address: int, flags: int | None) -> bool:
    """A capsule from before DLPack 1.0 cannot say that it is read-only, so something else must say that it is not."""
    libraries = {own.__module__.partition(".")[0] for own in type(producer).__mro__}
    if libraries & {"jax", "jaxlib"}:  # its arrays never change, though its capsules do not say so
        return False
    if flags is not None:
        return not flags & (_READ_ONLY | _IS_COPIED)
    if libraries & _MUTABLE_LIBRARIES:
        return True
    interface = getattr(producer, "__array_interface__", None) or getattr(producer, "__cuda_array_interface__", {})
    return bool(interface.get("data") == (address, False))


def produce(array: Array, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """NumPy makes the capsule, and so owns its deleter, which may then run on any thread and at any time."""
    capsule = (as_raw(array) if is_bf16(array.dtype) else array).__dlpack__(max_version=max_version)
    tensor, _ = _contents(capsule)
    tensor.device_type, tensor.device_id = device
    if is_bf16(array.dtype):
        tensor.code = _BFLOAT
    return capsule
