"""Makes fusion happen on small arrays, with tiles so small that they have many edges, and notes what is fused."""

import os
from contextlib import contextmanager
from random import Random
from unittest.mock import patch

from krn.runtime.compiled.specialization import Specialization
from krn.runtime.kernels import recording


def tiles_for(seed):
    """A depth in steps, and a tile's extent. Zeros leave all to merging."""
    random = Random(f"tiles {seed}")
    if random.random() < 0.25:
        return 0, 0
    return random.choice([2, 2, 3, 4, 5]), random.choice([1, 3, 4, 8, 8, 16, 33])


def _mechanisms(instance):
    if (pipeline := instance.prepared.pipeline) is None:
        return ["surveyed" if instance.signature.name.endswith("_survey") else "merged"]
    visits = ["receivers" if stage.is_sink else "sources" for stage in pipeline.stages if stage.visits]
    return ["time-tiled" if pipeline.outline.is_loop else "pipelined", *visits]


@contextmanager
def forced(depth, tile):
    """Gives the set of the mechanisms whose kernels have run, for the programs that are compiled inside."""
    mechanisms, compiled = set(), Specialization.compiled

    def noting(specialization, *arguments):  # A kernel is compiled when it is first launched.
        if " fused for " in specialization.identity:
            mechanisms.update(_mechanisms(specialization.instance))
        return compiled(specialization, *arguments)

    variables = {"KRN_TEST_TILES": f"{depth},{tile}", "KRN_TEST_INLINE": "1"}
    with (
        patch.dict(os.environ, variables),
        patch.object(Specialization, "compiled", noting),
        patch.object(recording, "_WORTH_A_PROGRAM", 0),
    ):
        yield mechanisms
