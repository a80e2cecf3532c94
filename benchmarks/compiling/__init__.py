"""How compile time and memory grow with a kernel's length."""

import json
import os
import subprocess
import sys
import tempfile

from benchmarks.harness.timing import summarize
from benchmarks.kernels.with_krn import start

__all__ = ["prepare", "start"]

HEAD = "kernel k(x: read f32[N] border clamp, y: write f32[N]) over (i in 0..N) {\n"
SCRIPT = """
import json, sys, time, numpy as np, krn
# getrusage would give the parent's peak, where that is higher.
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
x = np.ones(99, np.float32)
krn.compile("kernel k(x: read f32[N], y: write f32[N]) over (i in 0..N) { y[i] = x[i]; }").k(x)
before, start = peak(), time.perf_counter()
y = krn.compile(sys.stdin.read()).k(x)
print(json.dumps([time.perf_counter() - start, peak() - before, float(y[50])]))
"""


def source_of(kind, count):
    loads = [f"x[i + {k % 7}]" for k in range(count)]
    if kind == "terms":
        return f"{HEAD}y[i] = {' + '.join(loads)};\n}}"
    lines = (f"if v > {k}.5 {{ v = 0.0; }}" if k % 10 == 9 else f"v += {load};" for k, load in enumerate(loads))
    return "\n".join([f"{HEAD}var v = 0.0;", *lines, "y[i] = v;\n}"])


def prepare(case, settings):
    count, kind = case.split("-")
    count = int(count) // (10 if settings.small else 1)

    def measure():
        with tempfile.TemporaryDirectory() as cache:
            command, environment = [sys.executable, "-c", SCRIPT], os.environ | {"KRN_CACHE_DIR": cache}
            output = subprocess.check_output(command, input=source_of(kind, count), env=environment, text=True)
        seconds, kibibytes, result = json.loads(output)
        assert result == (count if kind == "terms" else count - count // 10)
        return summarize([seconds], note=f"peak memory grew by {kibibytes >> 10} MiB")

    return measure
