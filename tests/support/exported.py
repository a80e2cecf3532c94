"""Builds an exported library, and calls it through ctypes as a C program would."""

import ctypes
import re
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import krn
from krn.cli.main import main
from krn.compiler.signature import ValueParameter
from krn.dsl.layout import dtype_of
from krn.dsl.types import Array
from krn.runtime.arrays.halves import is_half
from support.machine import find_program, require_program
from support.processes import output_of

OK, MISMATCH, BAD_ARGUMENT, FAULT, DEVICE_ERROR = range(5)
STRICT = ["-Wall", "-Wextra", "-Werror"]


def build(*words, status=0):
    with pytest.raises(SystemExit) as leaving:
        main(["build", *map(str, words)])
    assert (leaving.value.code or 0) == status


def nvcc():
    return find_program("nvcc") or pytest.skip("nvcc is not installed")


def shared_library(folder, target, architecture="native"):
    flags, path = ["-O1", "-fPIC", "-std=c99", *STRICT], folder / "libsim.so"
    if target == "cuda":
        code = "--generate-code=arch=compute_90a,code=sm_90a" if architecture == "sm_90a" else f"-arch={architecture}"
        options = [code, "--fmad=false", "-shared", "-Xcompiler", ",".join(["-fPIC", *STRICT])]
        output_of([nvcc(), *options, "sim.c", "sim_kernels.cu", "-o", path], cwd=folder)
    else:
        rest = ["sim_kernels.o", "-pthread", "-lm"] if target == "cpu" else ["sim_kernels.c", "-l:libOpenCL.so.1"]
        output_of([require_program("cc"), *flags, "-shared", "sim.c", *rest, "-o", path], cwd=folder)
    return path


class Stack(ctypes.Structure):
    _fields_ = [("items", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("capacity", "size", "dropped"))]


class Library:
    def __init__(self, source, target, folder, *words, architecture="native"):
        build(source, *words, "--target", target, "--name", "sim", "-o", folder)
        self.functions = re.findall(r"sim_launch_\w+", Path(folder, "sim.h").read_text())
        self.c, self.context = ctypes.CDLL(shared_library(folder, target, architecture)), ctypes.c_void_p()
        self.c.sim_error.restype = ctypes.c_char_p
        assert self.c.sim_create(ctypes.byref(self.context), None) == OK, self.error

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.c.sim_destroy(self.context)

    @property
    def error(self):
        return self.c.sim_error(self.context).decode()

    def call(self, name, *arguments):
        return self.c[f"sim_{name}"](self.context, *arguments)

    def uploaded(self, array):
        memory, size = ctypes.c_void_p(), ctypes.c_size_t(array.nbytes)
        assert self.call("allocate", size, ctypes.byref(memory)) == OK, self.error
        assert self.call("upload", memory, array.tobytes(), size) == OK, self.error
        return memory

    def downloaded(self, memory, like):
        array = np.empty(like.shape, like.dtype)
        assert self.call("download", ctypes.c_void_p(array.ctypes.data), memory, ctypes.c_size_t(array.nbytes)) == OK
        return array

    def run(self, signature, given, function=None):
        """The status after a sync, and each accessor's contents. A stack is given as its capacity.

        A symbol may be left out if it is the length of an axis.
        """
        arguments, arrays = {}, {}
        for own in signature.parameters:
            if isinstance(own, ValueParameter):
                arguments[own.name] = _by_value(given[own.name], own.type)
            elif own.mode == "push":
                arrays[own.name] = np.zeros(given[own.name], dtype_of(own.element))
                arguments[own.name] = ctypes.pointer(Stack(self.uploaded(arrays[own.name]), given[own.name]))
            else:
                arrays[own.name] = given[own.name]
                arguments[own.name] = self.uploaded(given[own.name])
        lengths = {
            dim: n for own in signature.accessors for dim, n in zip(own.dims, arrays[own.name].shape, strict=True)
        }
        symbols = [ctypes.c_int64(given[name] if name in given else lengths[name]) for name in signature.symbols]
        launch = self.c[function or f"sim_launch_{signature.name}"]
        status = launch(self.context, *arguments.values(), *symbols) or self.call("sync")
        outputs = {}
        for name, like in arrays.items():
            memory = arguments[name]
            if hasattr(memory, "contents"):
                memory, like = ctypes.c_void_p(memory.contents.items), like[: memory.contents.size]
            outputs[name] = self.downloaded(memory, like)
            self.call("free", memory)
        return status, outputs


def _by_value(value, type_):
    data = np.array(value, dtype_of(type_).base).tobytes()
    if isinstance(type_, Array):
        return data
    return np.ctypeslib.as_ctypes_type(_as_in_c(dtype_of(type_))).from_buffer_copy(data)


def _as_in_c(dtype):
    """A half is its bits, and a complex number a pair."""
    if dtype.kind == "c":
        return np.dtype([(part, f"f{dtype.itemsize // 2}") for part in ("re", "im")], align=True)
    if dtype.names:
        return np.dtype([(name, _as_in_c(dtype[name].base), dtype[name].shape) for name in dtype.names], align=True)
    return np.dtype("u2") if is_half(dtype) else dtype


def in_python(kernel, given):
    """What `Library.run` should give, with the text of the error. Every accessor is given."""
    arguments = deepcopy(given)
    accessors = kernel.specialize().signature.accessors
    for own in accessors:
        if own.mode == "push":
            arguments[own.name] = krn.Stack(dtype_of(own.element), given[own.name])
    status, text = OK, None
    try:
        kernel(**arguments)
        krn.sync()
    except (krn.KernelFault, krn.LaunchError) as error:
        status, text = FAULT if isinstance(error, krn.KernelFault) else BAD_ARGUMENT, str(error)
    outputs = {
        own.name: arguments[own.name].numpy() if own.mode == "push" else arguments[own.name] for own in accessors
    }
    return status, text, outputs


class Twins:
    """A source's kernels and programs, or `only` the one named, from Python and exported. None may be generic.

    with Twins(text, "cpu", tmp_path) as twins:
        twins.compare("relax", u=np.ones((4, 4), "f4"), steps=3)
    """

    def __init__(self, text, target, folder, check="bounds", only=None, architecture="native"):
        path = Path(folder, "twins.krn")
        path.write_text(text)
        self.module, self.target = krn.load(path, backend=target, check=check), target
        words = *filter(None, [only]), "--check", check
        self.library = Library(path, target, Path(folder), *words, architecture=architecture)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.__exit__()

    def exported(self, name, /, **given):
        """The status, the text of the error or None, and each accessor's contents. The given arrays do not change."""
        status, outputs = self.library.run(self.module[name].specialize().signature, given)
        return status, self.library.error if status else None, outputs

    def compare(self, name, /, **given):
        """Asserts that both agree in all that the language defines, and returns what `exported` does."""
        status, text, outputs = found = self.exported(name, **given)
        *expected, expected_outputs = in_python(self.module[name], given)
        assert [status, text] == expected
        if status == FAULT and self.target != "cpu":  # a GPU goes on for a while
            return found
        for own in self.module[name].specialize().signature.accessors:
            items = [list(map(repr, each[own.name].reshape(-1).tolist())) for each in (outputs, expected_outputs)]
            order = sorted if own.mode == "push" else list
            assert order(items[0]) == order(items[1]), own.name
        return found
