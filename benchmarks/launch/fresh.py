"""Times that only a new process can show."""

import os
import subprocess
import sys
import tempfile

from benchmarks.harness.timing import summarize


def _seconds(setup, statement, cache):
    script = f"{setup}\nimport time\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    caches = dict.fromkeys(("KRN_CACHE_DIR", "NUMBA_CACHE_DIR"), cache)
    # An installed package has its bytecode, and a checkout gets it from the run that comes first.
    environment = os.environ | caches | {"PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def in_new_processes(setup, statement, settings, *, warm):
    """The time of `statement`, with an empty compile cache or with the one that an earlier process left."""

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            _seconds(setup, statement, folder)
            repeats = range(1 if settings.small else 5)
            return summarize([_seconds(setup, statement, folder if warm else f"{folder}/{k}") for k in repeats])

    return measure


def import_time(package, settings):
    return in_new_processes("", f"import {package}", settings, warm=True)


def first_launch(case, imports, launch, settings):
    """`launch` runs the wave on `u` and `up`. The package's own import is not counted, but all that it puts off is."""
    setup = f"{imports}\nimport numpy as np\nu, up = np.ones((2, 256, 256), np.float32)"
    return in_new_processes(setup, f"{launch}\nassert up[-1, -1] == 1", settings, warm=case == "first-cached")
