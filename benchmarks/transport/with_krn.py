"""The sample itself, with the default checks."""

from benchmarks.kernels.with_krn import start
from benchmarks.transport import ENERGY, checked, photon_count
from samples.photon_transport.main import Beam

__all__ = ["prepare", "start"]


def prepare(case, settings):
    return checked(Beam(photon_count(settings), ENERGY), settings, lambda buffer: buffer.numpy())
