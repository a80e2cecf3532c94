"""JAX: `grad` of a scan over segments, each of which is a scan under `jax.checkpoint`."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gradients import program_of, segment_of, trial
from benchmarks.gradients.by_slices import losses


def start(settings):
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


def _loop(step, state, steps):
    segment = jax.checkpoint(lambda state, turns: jax.lax.scan(step, state, turns))
    return jax.lax.scan(segment, state, jnp.arange(steps).reshape(-1, segment_of(steps)))


def prepare(case, settings):
    loss = losses(jnp, _loop, lambda array, index, values: array.at[index].add(values))[program_of(case)]

    def prepared(*given):
        counts = [at for at, own in enumerate(given) if isinstance(own, int)]
        gradient = jax.jit(jax.grad(loss), static_argnums=counts)
        arguments = [own if isinstance(own, int) else jnp.asarray(own) for own in given]
        return lambda: gradient(*arguments).block_until_ready()

    return trial(case, settings, prepared, np.asarray)
