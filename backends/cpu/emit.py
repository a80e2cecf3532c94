"""A kernel as an LLVM module with the two functions that pool.ll runs."""

from __future__ import annotations

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.control import Control
from krn.backends.cpu.llvm.state import State
from krn.backends.cpu.llvm.storage import PADDING, Scratch, Storage
from krn.backends.cpu.llvm.vectors import Value, Vectors
from krn.backends.cpu.llvm.writer import Writer
from krn.backends.cpu.schedule.plan import FIRST, LAST, THREADS, Plan
from krn.backends.cpu.schedule.reductions import SHARED, shared_words
from krn.backends.cpu.schedule.scheduler import schedule
from krn.backends.cpu.target import Target, host_target
from krn.compiler import build, ir
from krn.compiler.intervals import launch_limits
from krn.compiler.traverse import accesses_in
from krn.dsl.layout import offset_of, size_of
from krn.dsl.types import I64

_THREAD_PARAMETERS = "ptr %worker, i64 %threads"
# The loader puts the addresses of outside functions in writable memory, of which it reserves none for a module without.
_ROOM = "@krn_room = global i64 1"


def emit(kernel: ir.Kernel, target: Target | None = None) -> str:
    """For this machine's processor, unless another is given."""
    target = target or host_target()
    module = _Module(schedule(kernel, target), target)
    functions = [module.plan_function(), *module.work_functions()]
    name = kernel.name.encode("ascii", "backslashreplace").decode()
    return "\n\n".join([f"; kernel {name}", "\n".join(module.declarations.values()), *functions]) + "\n"


def static_local_bytes(kernel: ir.Kernel) -> int:
    fixed = [memory for memory in kernel.locals if memory.dynamic_offset is None]
    return sum((build.integer_value(build.product(memory.extents)) or 0) * size_of(memory.element) for memory in fixed)


class _Module:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan = plan
        self.kernel = plan.kernel
        self.target = target
        self.declarations = {"krn_room": _ROOM}

    def begin(self) -> State:
        """A function that has the kernel's scalars."""
        out = Writer(self.declarations)
        state = State(Vectors(out, self.target, 1, 32), Storage(out, self.kernel), launch_limits(self.kernel))
        for var in self.kernel.scalars:
            at = out.value(f"getelementptr i8, ptr %block, i64 {offset_of(self.kernel.block, var.name)}")
            state.define(var, Accesses(state.lanes).load(Address(var.type, at, 0), None))
        return state

    def plan_function(self) -> str:
        state = self.begin()
        tasks, cost = state.evaluate(self.plan.tasks), state.evaluate(self.plan.cost)
        state.out.do(f"store i64 {tasks.text}, ptr %planned")
        state.out.do(f"store double {cost.text}, ptr {state.out.value('getelementptr i8, ptr %planned, i64 8')}")
        words = shared_words(self.kernel)
        state.out.do(f"store i64 {words}, ptr {state.out.value('getelementptr i8, ptr %planned, i64 16')}")
        state.out.do("ret void")
        return state.out.definition("define void @krn_plan(ptr %block, ptr %planned) nounwind")

    def work_functions(self) -> tuple[str, str]:
        """The pointers pass through a call, since only a parameter can be marked as having no alias."""
        plan, state = self.plan, self.begin()
        out, control = state.out, Control(state, "stop")
        state.define(THREADS, Value(I64, "%threads"))
        if output := plan.output:
            pointer = f"%buffer{self.kernel.buffers.index(output.place.memory)}"
            state.define(output.address, Value(I64, out.value(f"ptrtoint ptr {pointer} to i64")))
            state.storage.streams = dict.fromkeys(output.streamed, state.evaluate(output.streams).text)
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
        if state.storage.streams:
            out.call("void", "llvm.x86.sse.sfence")
        out.do("ret void")
        header = f"define internal void @run({self.run_parameters(state.storage.scratch)}) {self.attributes()}"
        return out.definition(header), self.entry(state.storage.scratch)

    def run_parameters(self, scratch: list[Scratch]) -> str:
        atomic = {access.place.memory for access in accesses_in(self.plan.run) if isinstance(access, ir.Atomic)}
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

    def entry(self, scratch: list[Scratch]) -> str:
        state = self.begin()
        out = state.out
        state.define(THREADS, Value(I64, "%threads"))
        arguments = ["ptr %block", _THREAD_PARAMETERS]
        for number in range(len(self.kernel.buffers)):
            at = out.value(f"getelementptr ptr, ptr %pointers, i64 {number}")
            arguments.append(f"ptr {out.value(f'load ptr, ptr {at}')}")
        offsets = [str(PADDING)]
        for part in scratch:
            lines = build.op("div", build.add(build.op("max", part.bytes, 0), PADDING + 63), 64)
            offsets.append(out.value(f"add i64 {offsets[-1]}, {state.evaluate(build.mul(lines, 64)).text}"))
        if scratch:
            heap = out.call("ptr", "aligned_alloc", ("i64", "64"), ("i64", offsets[-1]))
            out.go_on_if(out.value(f"icmp ne ptr {heap}, null"), "done")
            arguments += [f"ptr {out.value(f'getelementptr i8, ptr {heap}, i64 {offset}')}" for offset in offsets[:-1]]
        out.do(f"call void @run({', '.join(arguments)})")
        if scratch:
            out.call("void", "free", ("ptr", heap))
        out.enter("done")
        out.do("ret void")
        return out.definition(f"define void @krn_work(ptr %block, ptr %pointers, {_THREAD_PARAMETERS}) nounwind")
