"""A kernel as an LLVM module with the two functions that pool.ll runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.control import Control
from krn.backends.cpu.llvm.locks import PageLock
from krn.backends.cpu.llvm.state import State
from krn.backends.cpu.llvm.storage import PADDING, Scratch, Storage, bytes_of
from krn.backends.cpu.llvm.vectors import Value, Vectors
from krn.backends.cpu.llvm.writer import Writer
from krn.backends.cpu.lowering.phases import lower
from krn.backends.cpu.lowering.pipelines import lower_pipeline
from krn.backends.cpu.lowering.plan import FIRST, LAST, THREADS, Launch, Plan
from krn.backends.cpu.lowering.reductions import SHARED
from krn.backends.cpu.lowering.scatters import LockedReduce
from krn.backends.cpu.native import ROOM
from krn.backends.cpu.policy import choose, fold_order
from krn.backends.cpu.policy.pipelines import tiling
from krn.backends.cpu.target import Target, host_target
from krn.compiler import build, ir
from krn.compiler.nest.scheduler import scheduled
from krn.compiler.signature import Schedule, Sizes
from krn.compiler.traverse import accesses_in
from krn.dsl.layout import offset_of, size_of
from krn.dsl.types import I64

_THREAD_PARAMETERS = "ptr %worker, i64 %threads"


def emit(kernel: ir.Kernel, target: Target | None = None, schedule: Schedule | None = None) -> str:
    """For this machine's processor and large launches, unless a target and a schedule are given."""
    target = target or host_target()
    nest = choose(kernel, Sizes(), target).nest if schedule is None else scheduled(kernel, fold_order, schedule)
    depth = (kernel.pipeline.depth or tiling(kernel.pipeline.outline, target).depth) if kernel.pipeline else 0
    module = _Module(lower_pipeline(nest, depth, target) if kernel.pipeline else lower(nest, target), target)
    functions = [module.plan_function(), *module.work_functions()]
    name = kernel.name.encode("ascii", "backslashreplace").decode()
    return "\n\n".join([f"; kernel {name}", "\n".join(module.declarations.values()), *functions]) + "\n"


def static_local_bytes(kernel: ir.Kernel) -> int:
    fixed = [memory for memory in kernel.locals if memory.dynamic_offset is None]
    return sum((build.integer_value(build.product(memory.extents)) or 0) * size_of(memory.element) for memory in fixed)


class _Module:
    def __init__(self, launch: Launch, target: Target) -> None:
        self.launch = launch
        self.kernel = replace(launch.kernel, buffers=launch.kernel.buffers + launch.workspaces)
        self.target = target
        self.declarations = {"krn_room": ROOM}

    def begin(self) -> State:
        """A function that has the kernel's scalars."""
        out = Writer(self.declarations)
        state = State(Vectors(out, self.target, 1, 32), Storage(out, self.kernel), self.launch.limits)
        for var in self.kernel.scalars:
            at = out.value(f"getelementptr i8, ptr %block, i64 {offset_of(self.kernel.block, var.name)}")
            state.define(var, Accesses(state.lanes).load(Address(var.type, at, 0), None))
        return state

    def load_pointers(self, out: Writer) -> None:
        for number in range(len(self.launch.kernel.buffers)):
            out.do(f"%buffer{number} = load ptr, ptr {out.value(f'getelementptr ptr, ptr %pointers, i64 {number}')}")

    def phases(self, out: Writer) -> Iterator[tuple[int, Plan]]:
        """What is written for each runs if `%phase` is its number."""
        for number, plan in enumerate(self.launch.phases):
            with out.only_if(out.value(f"icmp eq i64 %phase, {number}")):
                yield number, plan

    def offsets(self, state: State, sizes: Iterable[ir.Expr]) -> list[str]:
        """Of padded blocks of these bytes, and of their end."""
        offsets = [str(PADDING)]
        for size in sizes:
            lines = build.op("div", build.add(build.op("max", size, 0), PADDING + 63), 64)
            offsets.append(state.out.value(f"add i64 {offsets[-1]}, {state.evaluate(build.mul(lines, 64)).text}"))
        return offsets

    def plan_function(self) -> str:
        state = self.begin()
        out = state.out
        self.load_pointers(out)

        def give(field: int, type_: str, text: str) -> None:
            out.do(f"store {type_} {text}, ptr {out.value(f'getelementptr i64, ptr %planned, i64 {field}')}")

        for _, plan in self.phases(out):
            Control(state, None).block(plan.opening)
            give(0, "i64", state.evaluate(plan.tasks).text)
            give(1, "double", state.evaluate(plan.cost).text)
            give(4, "i64", str(plan.shared_words))
        give(2, "i64", str(len(self.launch.phases)))
        give(
            3, "i64", self.offsets(state, map(bytes_of, self.launch.workspaces))[-1] if self.launch.workspaces else "0"
        )
        out.do("ret void")
        return out.definition("define void @krn_plan(ptr %block, ptr %pointers, i64 %phase, ptr %planned) nounwind")

    def work_functions(self) -> list[str]:
        runs = [self.run_function(number, plan) for number, plan in enumerate(self.launch.phases)]
        return [*(text for text, _ in runs), self.entry([scratch for _, scratch in runs])]

    def run_function(self, number: int, plan: Plan) -> tuple[str, list[Scratch]]:
        """The pointers pass through a call, since only a parameter can be marked as having no alias."""
        state = self.begin()
        out, control = state.out, Control(state, "stop")
        state.define(THREADS, Value(I64, "%threads"))
        for output in plan.outputs:
            pointer = f"%buffer{self.kernel.buffers.index(output.place.memory)}"
            state.define(output.address, Value(I64, out.value(f"ptrtoint ptr {pointer} to i64")))
            state.storage.streams |= dict.fromkeys(output.streamed, state.evaluate(output.streams).text)
        if any(isinstance(access, LockedReduce) for access in accesses_in(plan.run)):
            state.lock = PageLock(out)
        control.block(plan.setup)
        out.enter("claim")
        claimed = out.call("{ i64, i64 }", "krn_claim", ("ptr", "%worker"))
        first, last = (out.value(f"extractvalue {{ i64, i64 }} {claimed}, {field}") for field in (0, 1))
        out.go_on_if(out.value(f"icmp ne i64 {first}, {last}"), "finish")
        state.define(FIRST, Value(I64, first, 0, (0, I64.highest - 1)))
        state.define(LAST, Value(I64, last, 0, (1, I64.highest)))
        control.block(plan.run)
        out.jump("claim")
        out.start("finish")
        if plan.finish:
            state.storage.locate(SHARED, out.call("ptr", "krn_lock", ("ptr", "%worker")))
            Control(state, None).block(plan.finish)
            out.call("void", "krn_unlock", ("ptr", "%worker"))
        out.enter("stop")
        if state.lock:
            state.lock.release()
        if state.storage.streams:
            out.call("void", "llvm.x86.sse.sfence")
        out.do("ret void")
        scratch = state.storage.scratch
        header = f"define internal void @run{number}({self.run_parameters(plan, scratch)}) {self.attributes()}"
        return out.definition(header), scratch

    def run_parameters(self, plan: Plan, scratch: list[Scratch]) -> str:
        atomic = {own.place.memory for own in accesses_in(plan.run) if isinstance(own, ir.Atomic | ir.Reduce)}
        parameters = [f"ptr noalias readonly dereferenceable({size_of(self.kernel.block)}) %block", _THREAD_PARAMETERS]
        for number, memory in enumerate(self.kernel.buffers):
            parameters.append(f"ptr {'' if self.kernel.aliased or memory in atomic else 'noalias '}%buffer{number}")
        return ", ".join([*parameters, *(f"ptr noalias {part.pointer}" for part in scratch)])

    def attributes(self) -> str:
        bits = 8 * self.target.vector_bytes
        attributes = f'noinline nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        if self.target.has("avx2"):
            # LLVM otherwise makes a branch for each lane of a gather on AMD's processors.
            attributes += f' "target-features"="{self.target.features},+fast-gather"'
        return attributes

    def entry(self, scratches: list[list[Scratch]]) -> str:
        state = self.begin()
        out = state.out
        state.define(THREADS, Value(I64, "%threads"))
        self.load_pointers(out)
        shared = [
            "ptr %block",
            _THREAD_PARAMETERS,
            *(f"ptr %buffer{n}" for n in range(len(self.launch.kernel.buffers))),
        ]
        for offset in self.offsets(state, map(bytes_of, self.launch.workspaces))[:-1]:
            shared.append(f"ptr {out.value(f'getelementptr i8, ptr %workspace, i64 {offset}')}")
        for number, _ in self.phases(out):
            arguments, scratch = list(shared), scratches[number]
            *offsets, size = self.offsets(state, (part.bytes for part in scratch))
            if scratch:
                heap = out.call("ptr", "aligned_alloc", ("i64", "64"), ("i64", size))
                out.go_on_if(out.value(f"icmp ne ptr {heap}, null"), "done")
                arguments += [f"ptr {out.value(f'getelementptr i8, ptr {heap}, i64 {offset}')}" for offset in offsets]
            out.do(f"call void @run{number}({', '.join(arguments)})")
            if scratch:
                out.call("void", "free", ("ptr", heap))
        out.enter("done")
        out.do("ret void")
        parameters = f"ptr %block, ptr %pointers, {_THREAD_PARAMETERS}, i64 %phase, ptr %workspace"
        return out.definition(f"define void @krn_work({parameters}) nounwind")
