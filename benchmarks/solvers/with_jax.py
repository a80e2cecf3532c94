"""JAX: one compiled loop for each, whose steps work on whole arrays under masks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.solvers import inputs, trial


def start(settings):
    jax.config.update("jax_enable_x64", True)
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


def cholesky(a):
    index = jnp.arange(len(a))

    def column(k, a):
        rest = a[:, k] - a @ (a[k] * (index < k))
        return a.at[:, k].set(jnp.where(index < k, a[:, k], rest / jnp.sqrt(rest[k])))

    return lax.fori_loop(0, len(a), column, a)


def lu(a):
    index = jnp.arange(len(a))

    def eliminate(k, a):
        later = index > k
        factors = a[:, k] / a[k, k] * later
        return jnp.where(later[:, None] & (index == k), factors[:, None], a - jnp.outer(factors, a[k] * later))

    return lax.fori_loop(0, len(a), eliminate, a)


def substitute(a, x):
    index = jnp.arange(len(x))
    return lax.fori_loop(0, len(x), lambda i, x: x.at[i].set((x[i] - a[i] @ (x * (index < i))) / a[i, i]), x)


def orthonormalize(a, r):
    index = jnp.arange(len(r))

    def column(a, k):
        unit = a[:, k] / jnp.sqrt(a[:, k] @ a[:, k])
        lengths = unit @ a * (index >= k)
        return a - jnp.outer(unit, lengths), lengths

    return lax.scan(column, a, index)[1]


def shortest_paths(d):
    return lax.fori_loop(0, len(d), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), d)


def gauss_seidel(a):
    """Along a row it is a linear recurrence, and so a scan."""

    def compose(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    def row(turn, a):
        y = 1 + turn % (len(a) - 2)
        around = a[y - 1] + a[y + 1]
        terms = (around[:-2] + around[1:-1] + around[2:] + a[y, 1:-1] + a[y, 2:]).at[0].add(a[y, 0]) / 9
        return a.at[y, 1:-1].set(lax.associative_scan(compose, (jnp.full(len(terms), 1 / 9), terms))[1])

    return lax.fori_loop(0, 2 * (len(a) - 2), row, a)


def conjugate_gradients(b):
    def improve(state):
        x, r, p, rr = state
        u = jnp.pad(p, 1)
        q = 4 * p - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]
        alpha = rr / jnp.sum(p * q)
        r = r - alpha * q
        following = jnp.sum(r * r)
        return x + alpha * p, r, r + following / rr * p, following

    return lax.while_loop(lambda state: state[3] > 1e-16, improve, (jnp.zeros_like(b), b, b, jnp.sum(b * b)))[0]


def prepare(case, settings):
    arguments, function = list(map(jnp.asarray, inputs(case, settings))), jax.jit(globals()[case])
    return trial(case, settings, lambda: arguments, lambda *own: function(*own).block_until_ready(), np.asarray)
