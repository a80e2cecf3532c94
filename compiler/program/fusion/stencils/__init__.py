"""Finds the pipelines (`nest.pipelines`) in a program's host IR: time loops, and chains of stencils.

| | |
|---|---|
| `search` | Walks the host IR, and knows which buffers are needed after each place |
| `loops`, `chains` | Rewrite a loop or a run of launches, where the device and the sizes gain |
| `turns` | Moves what depends on a loop's variable into the kernel, and its conditions out of the loop |
| `cells` | Computes a turn's own scalars where they are used |
| `region` | Follows the launches and swaps of one turn, and finds the buffers that become fields |
| `pieces` | Gives each store of a launch its positions |
| `indices` | Finds the launches that are sparse, and the loads that choose between neighbours |
| `sparse` | Gives the stores of a sparse launch their positions |
| `surveys` | Makes the checks on data before the loop, and lists the sparse launches' work-items |
| `distances` | Bounds how far from the position a field is loaded |
| `stages` | Makes stages of the pieces, and lowers their borders |
| `assembly` | Decides what is carried and what needs a shadow, and makes the kernel |
| `outlines` | Counts its bytes and operations for the device |
| `room` | Says how much memory must be free for the shadows |
| `instance` | Answers the runtime's questions about that kernel, its footprints above all |
"""
