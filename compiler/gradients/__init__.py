"""Automatic differentiation. A derivative is an ordinary program in the host IR. A kernel is a program of one launch.

| | |
|---|---|
| `request` | Which derivative is wanted, and its parameters |
| `instance` | Puts that program together |
| `kernels` | The tangent and the adjoint of one launch |
| `stages`, `rules` | What the passes know of a kernel; the standard programs that have a rule instead |
| `draft` | The kernels, buffers and names of the program that is being written |
| `routines`, `moves` | Write a small program into it; copies and sums of buffers |
| `aliases`, `jumps`, `stacks` | Normalise the primal: its operands differ, only `break` jumps, and nothing is pushed |
| `turns` | Counts a loop's turns, and finds its induction variables |
| `activity` | Which buffers depend on the named inputs, and which reach the outputs |
| `forward` | Forward mode |
| `reverse` | Reverse mode: the forward sweep that saves, and the reverse sweep |
| `cotangents`, `tape` | Where the reverse sweep has each cotangent, and each old value |
| `checkpoints` | Loops in reverse |
| `histories`, `placing` | Save a field once for two turns, or compute it where it is saved |
| `rows` | Finds the arrays of which a turn writes one row |
| `pruning`, `slicing`, `faults` | Remove dead statements and a kernel's dead stores, unless they may fault |
| `keeping` | Splits a kernel, so that a later backward pass has the sums of its products |
| `scopes` | Gives each temporary one short life |
"""
