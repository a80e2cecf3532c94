"""Indices that count from 1, as they come from a Fortran program."""

from pathlib import Path

import numpy as np

import krn

mod = krn.load(Path(__file__).with_name("out_of_bounds.krn"))
mod.gather(np.ones(1000, np.float32), np.int32([1, 500, 1000, 2, 1000]))
