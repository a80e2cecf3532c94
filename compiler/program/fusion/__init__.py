"""Fusion: rewrites a program's host IR so that it moves fewer bytes, with the same bits and the same fault.

Only launches that cannot fault are fused, and from their prepared IR, in which every float's bits are already decided.
Where a proof fails for a call's sizes, the launches run as they were. `passes` has the order.

| | |
|---|---|
| `binding` | Gives a launch's IR in the program's names, with the condition under which it cannot fault |
| `kernels` | Makes a kernel and its launch from such IR |
| `context` | What the passes share: the target, the new kernels and temporaries, and the notes for `krn explain` |
| `stencils` | Makes pipelines of chains of stencils and of time loops |
| `runs`, `plans` | Find the launches that follow one another, and choose what to do with them, by `costs` |
| `merging`, `inlining` | Make one of two `parts`; `sharing` then removes what is done twice |
| `notes` | Says what was merged, and why not |
| `temporaries` | Drops those that are left unused, and lets the rest share memory |
"""
