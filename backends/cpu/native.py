"""LLVM text to object code, and object code into this process."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from krn.backends.cpu.target import Target, host_target

VERSION = ".".join(map(str, llvm.llvm_version_info))
# The loader puts the addresses of outside functions in writable memory, of which it reserves none for a module without.
ROOM = "@krn_room = global i64 1"

_compiling = threading.Lock()  # a target machine serves one module at a time


def _new_machine(target: Target) -> Any:
    if target.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


_machine = cache(_new_machine)


def compile_object(text: str, target: Target, optimise: bool = True, linked: Sequence[str] = ()) -> bytes:
    """Each of the `linked` modules is optimised alone, and then joins the first."""
    with _compiling, llvm.create_context() as context, _parsed(text, context, target, optimise) as module:
        for other in linked:
            module.link_in(_parsed(other, context, target, True))
        return bytes(_machine(target).emit_object(module))


def _parsed(text: str, context: Any, target: Target, optimise: bool) -> Any:
    machine, module = _machine(target), llvm.parse_assembly(text, context)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    if optimise:
        _optimise(module, machine)
    return module


def _optimise(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


class Library:
    """Object code in memory, for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        empty = llvm.parse_assembly("")
        # The engine takes its machine over. llvmlite's memory manager keeps code and constants near each other.
        self._engine = llvm.create_mcjit_compiler(empty, _new_machine(host_target()), use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def share(self, names: tuple[str, ...]) -> None:
        """Let later libraries call these functions. The code then stays until the process is gone."""
        for name in names:
            llvm.add_symbol(name, self.address(name))
        self._engine.detach()
