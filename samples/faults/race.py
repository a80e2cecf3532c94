"""The inverse of a permutation that is none: 2 occurs twice."""

from pathlib import Path

import numpy as np

import krn

mod = krn.load(Path(__file__).with_name("race.krn"), check="full")
mod.invert(np.int32([3, 2, 0, 2]))
