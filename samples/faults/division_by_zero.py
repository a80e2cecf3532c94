"""The mean of an empty bin."""

from pathlib import Path

import numpy as np

import krn

mod = krn.load(Path(__file__).with_name("division_by_zero.krn"))
mod.mean(np.int32([10, 0, 9]), np.int32([2, 0, 3]))
