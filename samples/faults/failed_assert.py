"""A kernel that states what it needs of its data."""

from pathlib import Path

import numpy as np

import krn

mod = krn.load(Path(__file__).with_name("failed_assert.krn"))
mod.sound_speed(np.ones(4, np.float32), np.float32([1.0, 0.5, -0.01, 0.9]))
