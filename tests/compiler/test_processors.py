"""Code for narrower vectors gives the same bits, and code for ARM compiles."""

import pytest
from fuzz import comparison
from programs.corpus import PROGRAMS, runs_in

import krn
from krn.backends.cpu.device import CpuDevice
from krn.backends.cpu.emit import emit
from krn.backends.cpu.native import compile_object
from krn.backends.cpu.target import host_target
from krn.backends.export.processors import PROCESSORS
from krn.compiler.signature import Variant
from krn.runtime.devices import host

RUNS = list({(run.path, run.kernel): run for path in PROGRAMS for run in runs_in(path) if not run.fault}.values())


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["x86-64-v2", "x86-64-v3"])
def test_without_avx512(processor, monkeypatch):
    if not host_target().has("avx2"):
        pytest.skip("this processor lacks AVX2")

    def results(run):
        typed, fixed, arguments = run.prepared()
        kernel = krn.load(run.path, check=run.check)[run.kernel]
        _, outputs = comparison.launched(kernel, typed, arguments | fixed, in_buffers=False)
        return {name: sorted(map(repr, array.reshape(-1))) for name, array in outputs.items()}

    runs = [run for run in RUNS if not run.near][processor == "x86-64-v3" :: 2]
    expected = list(map(results, runs))
    narrow = CpuDevice(PROCESSORS[processor])
    monkeypatch.setattr(host(), "_chosen_target", narrow.target)
    monkeypatch.setitem(vars(host()), "fingerprint", narrow.fingerprint)
    assert list(map(results, runs)) == expected


@pytest.mark.slow
def test_neon_compiles():
    target = PROCESSORS["neoverse-v2"]
    for run in RUNS[::3]:
        called = krn.load(run.path)[run.kernel].specialize(**run.prepared()[1])
        for instance in [own.instance for own in (called.kernels if called.is_program else [called])][:2]:
            kernel, _ = instance.build(Variant(instance.unproved(None), small=True))
            assert compile_object(emit(kernel, target), target).startswith(b"\x7fELF")
