"""What a user of PyTorch would write for each kernel, with its library routine where there is one."""

import torch
from torch.nn import functional

WEIGHTS = -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560


def gemv(a, x):
    return a @ x


def two_gemv(a, b, x):
    return torch.addmv(b @ x, a, x, alpha=1.5, beta=1.2)


def both_ways(a, p, r):
    return a @ p, r @ a


def gram(a):
    return a.T @ a


def syr2k(a, b):
    half = a @ b.T
    return (half + half.T).tril_()


def symm(a, b):
    return (a.tril() + a.tril(-1).T) @ b


def long_product(a, b):
    return a.T @ b


def gathered_product(table, ids, w):
    return table[ids] @ w


def cosine(a, b):
    return functional.normalize(a) @ functional.normalize(b).T


def nearest(p, c):
    return torch.addmm((c * c).sum(1), p, c.T, alpha=-2).argmin(1)


def softmax(x):
    return x.softmax(1)


def layer_norm(x, w, b):
    return functional.layer_norm(x, w.shape, w, b)


def cross_entropy(x, label):
    return functional.cross_entropy(x, label, reduction="none")


def channel_moments(x):
    return x.mean((0, 2, 3)), (x * x).mean((0, 2, 3))


def causal_scores(q, k):
    return (q * q.shape[2] ** -0.5 @ k.mT).tril_()


def gated(x, w, v):
    return functional.silu(x @ w.T) * (x @ v.T)


def strided_conv(x, w):
    return functional.conv2d(x, w, stride=2, padding=w.shape[2] // 2)


def channels_last_conv(x, w):
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)


def depthwise_conv(x, w):
    return functional.conv2d(x, w[:, None], padding=w.shape[1] // 2, groups=len(w))


def max_pool(x):
    return functional.max_pool2d(x, 3, 2, 1)


def embedding_bag(table, ids):
    return functional.embedding_bag(ids, table, mode="sum")


def scatter_rows(x, ids, rows):
    return x.new_zeros(rows, x.shape[1]).index_add_(0, ids, x)


def column_sums(x):
    return x.sum(0)


def channels_last(x):
    return x.permute(0, 2, 3, 1).contiguous()


def running_sum(x):
    return x.cumsum(1)


def fir(x, taps):
    return functional.conv1d(x[None, None], taps[None, None])[0, 0]


def blur_pixels(a):
    padded = functional.pad(a.permute(2, 0, 1)[None], (2, 2, 2, 2), "replicate")
    return functional.avg_pool2d(padded, 5, 1)[0].permute(1, 2, 0)


def warp(a, flow):
    h, w = a.shape
    y = torch.arange(h, device=a.device)[:, None] + 4 * flow[..., 1]
    x = torch.arange(w, device=a.device) + 4 * flow[..., 0]
    row, column, u = y.floor().long(), x.floor().long(), x - x.floor()
    left, right = column.clamp(0, w - 1), (column + 1).clamp(0, w - 1)
    top, bottom = (torch.lerp(a[at, left], a[at, right], u) for at in (row.clamp(0, h - 1), (row + 1).clamp(0, h - 1)))
    return torch.lerp(top, bottom, y - y.floor())


def wide_laplacian(u):
    padded, total = functional.pad(u, (4,) * 6), 3 * WEIGHTS[0] * u
    for axis in range(3):
        line = padded[tuple(slice(None) if other == axis else slice(4, -4) for other in range(3))]
        for offset in (*range(-4, 0), *range(1, 5)):
            total.add_(line.narrow(axis, 4 + offset, u.shape[axis]), alpha=WEIGHTS[abs(offset)])
    return total


def potential(at, charge):
    squares = sum((at[:, axis] - at[:, axis, None]) ** 2 for axis in range(3))
    return (torch.rsqrt(squares + 0.01) * charge).sum(1) - 10 * charge
