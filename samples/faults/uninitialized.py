"""An `if` without its `else` leaves one element unwritten."""

from pathlib import Path

import numpy as np

import krn

mod = krn.load(Path(__file__).with_name("uninitialized.krn"), check="full")
kept = krn.empty(4, "f32")
mod.keep_positive(np.float32([1, 2, -3, 4]), kept)
mod.total(kept).item()
