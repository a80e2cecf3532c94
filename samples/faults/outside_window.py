"""One cell flows two cells in a step, but the window promises one."""

from pathlib import Path

import numpy as np

import krn

mod = krn.load(Path(__file__).with_name("outside_window.krn"))
speed = np.ones(64, np.float32)
speed[40] = 2.5
mod.advect(np.ones(64, np.float32), speed)
