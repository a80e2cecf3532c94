"""Try random programs against the reference interpreter. A seed gives the same program and arguments every time."""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path

from fuzz.campaign import FAMILIES, Campaign
from fuzz.trial import LEVELS

parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
families = parser.add_mutually_exclusive_group()
for name, family in FAMILIES.items():
    families.add_argument(f"--{name}", action="store_const", const=name, dest="family", help=f"try {family.help}")
parser.set_defaults(family="kernels")
targets = sorted({target for family in FAMILIES.values() for target in family.targets})
parser.add_argument("--targets", nargs="+", choices=targets, help="by default cpu, and the analysis where it applies")
parser.add_argument("--levels", nargs="+", choices=LEVELS, default=(), help="by default, one or two for each program")
parser.add_argument("--seed", type=int, default=0, help="the first one")
parser.add_argument("--count", type=int, default=1000)
parser.add_argument(
    "--seconds", type=float, default=math.inf, help="start no program, and shrink none, after this long"
)
parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes; 0 for none, as under mpiexec")
parser.add_argument("--shown", type=int, default=1, help="how many programs to print for each kind of finding")
parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--file", type=Path, help="try this program alone, with the arguments of --seed")
options = parser.parse_args()
known = FAMILIES[options.family].targets
options.targets = options.targets or FAMILIES[options.family].default_targets
if wrong := set(options.targets) - set(known):
    parser.error(f"{min(wrong)} is no target for these programs; there are: {', '.join(known)}")

campaign = Campaign(options)
with tempfile.TemporaryDirectory(prefix="krn-fuzz-") as cache:
    os.environ.update(KRN_CACHE_DIR=cache, POCL_KERNEL_CACHE="0")
    campaign.run()
campaign.report()
sys.exit(bool(campaign.findings))
