"""Each target's device code: its file, and how the host's tables refer to it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache, partial
from typing import Any

from krn.backends.cfamily import grid
from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.names import ascii_name, string
from krn.backends.cfamily.source import Generated
from krn.backends.cpu import device as cpu
from krn.backends.cpu.emit import emit, static_local_bytes
from krn.backends.cpu.native import compile_object
from krn.backends.cpu.pool import pool_text
from krn.backends.cpu.target import Target
from krn.backends.cuda import emit as cuda
from krn.backends.export import cards
from krn.backends.export.grids import dispatch_function
from krn.backends.export.lines import with_directives, with_line_table
from krn.backends.export.processors import c_test
from krn.backends.export.text import braced, fields
from krn.backends.opencl import emit as opencl
from krn.compiler import ir


class DeviceCode(ABC):
    suffix: str  # of its file
    host_parts: tuple[str, ...]  # in host/

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.file_name = f"{prefix}_kernels.{self.suffix}"
        self.declarations: list[str] = []  # ahead of the tables

    @abstractmethod
    def add(self, name: str, kernel: ir.Kernel) -> list[str]:
        """Takes a variant under a name of its own, and gives the initialiser of each `krn_code`."""

    @abstractmethod
    def constants(self) -> dict[str, object]: ...

    @abstractmethod
    def contents(self) -> bytes: ...


class CpuCode(DeviceCode):
    suffix = "o"
    host_parts = ("cpu",)

    def __init__(self, prefix: str, target: Target) -> None:
        super().__init__(prefix)
        self._target = target
        self._modules: list[str] = []

    def _linked(self, text: str) -> str:
        """Two libraries in one program must not share a symbol."""
        return text.replace("@krn_", f"@{self.prefix}_krn_")

    def add(self, name: str, kernel: ir.Kernel) -> list[str]:
        text = emit(kernel, self._target).replace("@krn_room = ", "@room = internal ")
        text = re.sub(r"@(?:krn_)?(plan|work|run\d+)\(", rf"@krn_{name}_\1(", text)
        self._modules.append(with_line_table(self._linked(text), ascii_name(kernel.name), kernel.span))
        functions = [f"{self.prefix}_krn_{name}_{role}" for role in ("plan", "work")]
        self.declarations.append(f"void {functions[0]}(void), {functions[1]}(void);")
        return [fields(local_bytes=static_local_bytes(kernel), plan_and_work=braced(functions))]

    def constants(self) -> dict[str, object]:
        return {
            "IS_HOST": 1,
            "KINDS": 1,
            "PROCESSOR": string(self._target.cpu),
            "PROCESSOR_SUITS": c_test(self._target),
            "MAX_THREADS": cpu.MAX_THREADS,
            "MAX_GROUP_SIZE": cpu.MAX_GROUP_SIZE,
            "MAX_LOCAL_BYTES": cpu.MAX_LOCAL_BYTES,
        }

    def contents(self) -> bytes:
        return compile_object(self._linked(pool_text(self._target)), self._target, False, self._modules)


class _GridCode(DeviceCode):
    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.sources: dict[str, Generated] = {}
        self.entries: list[str] = []

    def constants(self) -> dict[str, object]:
        axes = [len(entry["bounds"]) for source in self.sources.values() for entry in source.info["entries"]]
        # C has no empty arrays, and a program need not launch anything.
        counts = {"CODES": len(self.sources), "ENTRIES": len(self.entries), "GRID_AXES": max(axes, default=0)}
        return {"IS_HOST": 0} | {name: max(count, 1) for name, count in counts.items()}

    def _entry(self, code: str, info: dict[str, Any]) -> str:
        own = grid.Grid(**info["grid"])
        self.entries.append(f"{code}::{info['name']}")
        return fields(
            name=string(info["name"]),
            number=len(self.entries) - 1,
            threads=own.threads,
            axes=len(own.tile),
            merges=info["merges"],
            local_bytes=info["local_bytes"],
            leading_bytes=info["leading_bytes"],
            has_dynamic_memory=info["dynamic"],
        )

    def code(self, name: str, source: Generated, /, **more: object) -> str:
        info, self.sources[name] = source.info, source
        entries = [self._entry(name, own) for own in info["entries"]]
        lines = "".join(f"    {own},\n" for own in entries)
        self.declarations.append(f"static const krn_entry krn_{name}_entries[] = {{\n{lines}}};")
        self.declarations.append(dispatch_function(f"krn_{name}_dispatch", info))
        return fields(
            number=len(self.sources) - 1,
            entries=f"krn_{name}_entries",
            entry_count=len(info["entries"]),
            dispatch=f"krn_{name}_dispatch",
            parameter_bytes=info["parameter_bytes"],
            is_indirect=info["indirect"],
            **more,
        )


class CudaCode(_GridCode):
    suffix = "cu"
    host_parts = ("grid", "cuda")

    def add(self, name: str, kernel: ir.Kernel) -> list[str]:
        """The code for any card, and then that for each of `CARDS` if matrix units take part of the kernel."""
        dialect, symbol = replace(cuda.CUDA, line_directives=True), f"{self.prefix}_krn_{name}"
        plain = source_of(kernel, grid.CUDA_GPU, dialect)
        first = self.code(symbol, plain, needs_units=cards.rounds_as_units(kernel))
        sources = list(map(cache(partial(source_of, kernel, dialect=dialect)), cards.machines_for(kernel)))
        codes = {plain.text: first}
        for number, source in enumerate(sources):
            if source.text not in codes:
                users = [card for card, own in zip(cards.CARDS, sources, strict=True) if own.text == source.text]
                guarded = replace(source, text=cards.only_for(users, source.text))
                codes[source.text] = self.code(f"{symbol}_card{number}", guarded)
        return [first, *(codes[source.text] for source in sources)]

    def constants(self) -> dict[str, object]:
        table = ", ".join(card.initialiser for card in cards.CARDS)
        return super().constants() | {"KINDS": 1 + len(cards.CARDS), "CARDS": table}

    def contents(self) -> bytes:
        # The namespace keeps names apart, and the host finds the functions through the table.
        texts = {name: re.sub(r'(?m)^extern "C" ', "", source.text) for name, source in self.sources.items()}
        parts = [f"namespace {name} {{\n{text}}} // namespace {name}\n" for name, text in texts.items()]
        functions = "".join(f"    (const void*){entry},\n" for entry in self.entries)
        build = f"{self.prefix}_krn_build"
        parts.append(f"__device__ int {build} = KRN_BUILD;")
        parts.append(f'extern "C" const void* const {build}_symbol = &{build};')
        parts.append(f'extern "C" const void* const {self.prefix}_krn_functions[] = {{\n{functions}    0\n}};\n')
        # Unused helpers, and comparisons that a type decides, come with generated code.
        text = "\n".join(["#pragma nv_diag_suppress 177, 186, 550\n", cards.BUILD, *parts])
        return with_directives(text, self.file_name).encode()


class OpenCLCode(_GridCode):
    suffix = "c"
    host_parts = ("grid", "opencl_api", "opencl")

    def add(self, name: str, kernel: ir.Kernel) -> list[str]:
        dialect, codes = replace(opencl.OPENCL, line_directives=True), []
        for kind, machine in (("gpu", grid.ANY_GPU), ("processor", grid.PROCESSOR)):
            source, symbol = source_of(kernel, machine, dialect), f"{self.prefix}_krn_{name}_{kind}"
            self.declarations.append(f"extern const char *const {symbol}[];")
            codes.append(
                self.code(symbol, source, source=symbol, **{f"needs_{x}": True for x in source.info["features"]})
            )
        return codes

    def constants(self) -> dict[str, object]:
        return super().constants() | {"KINDS": 2, "THREADS_FOR_EACH_UNIT": grid.THREADS_FOR_EACH_UNIT}

    def contents(self) -> bytes:
        parts = ["/* Generated by krn: OpenCL C, which the driver builds at a kernel's first launch. */\n"]
        for name, source in self.sources.items():
            lines = with_directives(source.text, f"{name}.cl").splitlines(keepends=True)
            parts.append(
                f"const char *const {name}[] = {{\n{''.join(f'{string(own)},{chr(10)}' for own in lines)}0\n}};\n"
            )
        return "\n".join(parts).encode()
