"""Runs a pipeline with its fields in registers: 2.5-D blocking with overlapped tiles, and the turns unrolled.

A block marches down the first axis. Each thread has a patch of points on the other axes, and keeps the last few rows of
each field there. In one step every stage of every turn computes one row, as far ahead as its consumers need.

    for row in first - 2..last              two turns of b[y] = f(a[y - 1], a[y], a[y + 1])
        a0, a1, a2 = a1, a2, load(row + 2)
        b0, b1, b2 = b1, b2, f(a0, a1, a2)
        store(row, f(b0, b1, b2))

`fetches` finds what a body reads, `patches` what few points need, and `dataflow` how far ahead and how wide each stage
runs. `blocks` places the threads, `windows` holds and exchanges their values, `streams` moves rows from and to buffers,
`visits` adds the entries of listings, and `marching` writes the loop.
"""
