"""Which integer parameters the analysis should follow. The others count as data, so a launch may vary them freely."""

from __future__ import annotations

from krn.compiler import ir
from krn.compiler.analysis.model import Model
from krn.compiler.analysis.terms import Form, Role, forms_in, reach
from krn.compiler.analysis.tracing import trace
from krn.compiler.formula import names_in
from krn.compiler.signature import Signature, ValueParameter
from krn.compiler.traverse import variables_in
from krn.dsl.types import Scalar


def shaping_scalars(kernel: ir.Kernel, signature: Signature) -> frozenset[str]:
    """Those in dimensions, the domain or an index, and those that a guard compares with an index's variables."""
    values = (each for each in signature.parameters if isinstance(each, ValueParameter))
    candidates = {each.name for each in values if isinstance(each.type, Scalar) and each.type.is_integer}
    candidates |= set(signature.symbols)
    header = [extent for memory in (*kernel.buffers, *kernel.locals) for extent in memory.extents]
    header += [bound for axis in kernel.axes for bound in (axis.begin, axis.end)]
    names = ({var.name for var in variables_in(*header)} & candidates) | set(signature.symbols)
    names |= {name for own in signature.bounds for name in names_in(own.begin) | names_in(own.end)} & candidates
    if names == candidates:
        return frozenset(names)

    model = trace(kernel, candidates)
    uses = [(list(access.indices), access.guard) for access in model.accesses]
    uses += [
        (list(forms_in(each.condition)), each.guard)
        for each in model.obligations
        if signature.sites[each.site].kind in ("out-of-bounds", "outside-window")
    ]
    for forms, guard in uses:
        found = reach(forms)
        for form in forms_in(*reversed(guard)):
            if any(variable in found and not variable.is_fixed for variable in form.terms):
                found |= reach([Form({v: 1 for v in form.terms if v.is_fixed or v.role == Role.FREE})])
        names |= {variable.name for variable in found if variable.name}
    return frozenset(names)


def sizing_scalars(model: Model, signature: Signature) -> frozenset[str]:
    """The shaping scalars that the length of an axis, a loop or an array depends on."""
    lengths = [end - begin for begin, end in model.counters.values()]
    found = model.sources([*lengths, *model.symbols])
    dims = [dim for accessor in signature.accessors for dim in accessor.dims]
    dims += [dim for _, own in signature.local_arrays for dim in own]
    return signature.shaping & names_in(*dims).union(variable.name for variable in found if variable.name)
