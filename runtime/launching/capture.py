"""A launch that another library captures into a CUDA graph. A replay repeats its device work, and nothing else."""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.backends.errors import LaunchError
from krn.runtime.arrays.host import Array
from krn.runtime.arrays.libraries import is_tensor
from krn.runtime.binding.binder import Call
from krn.runtime.containers import exports
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.collection import Collection
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.containers.stack import Stack
from krn.runtime.faults.watch import SEALED
from krn.runtime.launching.calls import SiteFor, launch
from krn.runtime.launching.helpers import launch_helper
from krn.runtime.launching.operands import communicator_for, grouped
from krn.runtime.launching.outputs import allocate_outputs
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.staging import is_reachable
from krn.runtime.launching.streams import arrays_on, in_order
from krn.runtime.process import CAPTURING
from krn.runtime.ranks.world import SOLO


def _work_for_the_host(call: Call, setting: Setting) -> str | None:
    specialization = call.launch_shape.specialization
    if specialization.prints:
        return "it prints"
    if specialization.waits:
        return "the host must wait for its data"
    if communicator_for(call) is not SOLO:
        return "it runs on several ranks"
    if call.omitted and not any(isinstance(own, Buffer | Collection | DeviceArray) for own in call.operands.values()):
        return "its results would be NumPy's"
    device, dense_only = setting.device, setting.is_full or specialization.is_program
    for operand, accessors in grouped(call):
        name = accessors[0].name
        if isinstance(operand, np.ndarray):
            return f"{name} is on the host"
        if isinstance(operand, Buffer) and (shared := operand.store.exported) and shared is not device:
            return f"another library shares {name} on {shared.name}"
        if isinstance(operand, Buffer) and operand.slicing and specialization.is_program:
            return f"the view {name} would be copied"
        if isinstance(operand, Stack):
            return f"{name} is a stack"
        if isinstance(operand, Collection) and any(own.mode != "read" for own in accessors):
            return f"it writes the collection {name}"
        if (
            isinstance(operand, DeviceArray)
            and all(operand.shape)
            and not is_reachable(operand, accessors, device, dense_only)
        ):
            return f"{name} would be copied through the host; pass a contiguous array"
    return None


def launch_into_graph(call: Call, setting: Setting, site_for: SiteFor) -> list[Array | Buffer]:
    """Returns the outputs that were left out. Buffers are shared with the graph, so that they keep their memory."""
    device: Any = setting.device
    if reason := _work_for_the_host(call, setting):
        raise LaunchError(
            f"{call.launch_shape.specialization.title} cannot be captured in a CUDA graph, because {reason}"
        )
    CAPTURING.add(device)
    with device.capturing(setting.stream) as kept:
        # Their contents go to the device now, and not in each replay.
        kept += [exports.share(own, device) for own in call.operands.values() if isinstance(own, Buffer)]
        record, calls = SOLO.watch.for_graphs(device), SOLO.calls
        with in_order(call, setting):
            outputs = allocate_outputs(call)
            _, given = launch(call, setting, site_for)
            kept += [exports.share(own, device) for own in outputs if isinstance(own, Buffer)]
            if max(record.pending, default=0) > calls:
                launch_helper("relabel_fault", device, [record.allocation.handle], calls + 1, SOLO.calls, SEALED)
            # PyTorch keeps a graph's memory itself, and reuses that of temporaries within the graph.
            tensors = [name for name, own in arrays_on(device, call).items() if is_tensor(own.source)]
            kept += [own for name, own in given.held.items() if name not in tensors]
    return outputs
