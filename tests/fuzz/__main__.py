"""Try random programs against the reference interpreter. A seed gives the same program and arguments every time."""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path

from fuzz.campaign import Campaign
from fuzz.programs.trial import TARGETS as PROGRAM_TARGETS
from fuzz.trial import LEVELS, TARGETS

parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
parser.add_argument(
    "--targets", nargs="+", choices=sorted({*TARGETS, *PROGRAM_TARGETS}), help="by default analysis and cpu"
)
parser.add_argument("--levels", nargs="+", choices=LEVELS, default=(), help="by default, one or two for each program")
parser.add_argument("--nests", action="store_true", help="try kernels of loops under random schedules, on back ends")
parser.add_argument(
    "--steps", action="store_true", help="try the analysis on many launches of kernels with step numbers"
)
parser.add_argument("--programs", action="store_true", help="try programs of launches, also on ranks and exported")
parser.add_argument("--seed", type=int, default=0, help="the first one")
parser.add_argument("--count", type=int, default=1000)
parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes; 0 for none, as under mpiexec")
parser.add_argument("--shown", type=int, default=1, help="how many programs to print for each kind of finding")
parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--file", type=Path, help="try this program alone, with the arguments of --seed")
options = parser.parse_args()
options.targets = options.targets or ["analysis", "cpu"][options.nests :]
if wrong := set(options.targets) - set(PROGRAM_TARGETS if options.programs else TARGETS):
    parser.error(f"{min(wrong)} is no target {'with' if options.programs else 'without'} --programs")

campaign = Campaign(options)
with tempfile.TemporaryDirectory(prefix="krn-fuzz-") as cache:
    os.environ.update(KRN_CACHE_DIR=cache, POCL_KERNEL_CACHE="0")
    campaign.run()
print(", ".join(f"{name}: {count}" for name, count in campaign.counts.items()))
for kind, seeds in campaign.findings.items():
    print(f"{len(seeds)} x {kind}, with the seeds {seeds[:10]}")
sys.exit(bool(campaign.findings))
