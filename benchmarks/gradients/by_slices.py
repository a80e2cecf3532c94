"""The losses of gradients.krn on whole arrays, for NumPy and for JAX."""


def losses(xp, loop, added):
    """`loop(step, state, steps)` is a scan over the turns' numbers, and `added` is `array.at[index].add(values)`."""

    def wrapped(u):
        return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u

    def inside(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    def energy(u):
        return 0.5 * (u * u).sum()

    def wave(c, start, steps):
        (u, _), _ = loop(lambda s, _: ((2 * s[0] - s[1] + c * c * wrapped(s[0]), s[0]), 0), (start, start), steps)
        return energy(u)

    def heat(c, start, steps):
        return energy(loop(lambda u, _: (u + 0.4 * c * xp.pad(inside(u), 1), 0), start, steps)[0])

    def maxwell(c, start, steps):
        def step(state, _):
            e, hx, hy = state
            hx = hx - 0.5 * (xp.pad(e, 1)[2:, 1:-1] - e)
            hy = hy + 0.5 * (xp.pad(e, 1)[1:-1, 2:] - e)
            return (e + c * (hy - xp.pad(hy, 1)[1:-1, :-2] - hx + xp.pad(hx, 1)[:-2, 1:-1]), hx, hy), 0

        return energy(loop(step, (start, 0 * start, 0 * start), steps)[0][0])

    def shallow_water(c, start, steps):
        def step(state, _):
            h, u, v = state
            u, v = u - 0.3 * (xp.roll(h, -1, 1) - h), v - 0.3 * (xp.roll(h, -1, 0) - h)
            across, down = (c + h) * u, (c + h) * v
            return (h - 0.3 * (across - xp.roll(across, 1, 1) + down - xp.roll(down, 1, 0)), u, v), 0

        return 1e4 * energy(loop(step, (0.01 * start, 0 * start, 0 * start), steps)[0][0])

    def shot(c, at, w, ears):
        def step(state, t):
            u, old = state
            new = added(2 * u - old + c * inside(xp.pad(u, 1)), (at[:, 0], at[:, 1]), w[t])
            return (new, u), new[ears[:, 0], ears[:, 1]]

        return energy(loop(step, (xp.zeros_like(c), xp.zeros_like(c)), len(w))[1])

    def solve(c, b, steps):
        def step(state, _):
            x, r, p, rr = state
            q = 0.05 * c * p - inside(xp.pad(p, 1))
            alpha = rr / (p * q).sum()
            x, r = x + alpha * p, r - alpha * q
            return (x, r, r + (r * r).sum() / rr * p, (r * r).sum()), 0

        return energy(loop(step, (0 * b, b, b, (b * b).sum()), steps)[0][0])

    def bodies(c, start, steps):
        def step(state, _):
            x, v = state
            d = x[None] - x[:, None]
            v = v + 0.01 / len(x) * (d * (c * ((d * d).sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)
            return (x + 0.01 * v, v), 0

        return energy(loop(step, (start, 0 * start), steps)[0][1])

    return {own.__name__: own for own in (wave, heat, maxwell, shallow_water, shot, solve, bodies)}
