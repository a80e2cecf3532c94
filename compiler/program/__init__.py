"""Programs, from the typed tree to the host IR in `host`. `instance` has the order of the passes.

| On the typed tree | |
|---|---|
| `inlining` | Inlines the launched programs |
| `folds` | Turns folds into `over` blocks |
| `placement` | Puts each variable on the host or the device |
| `grouping`, `resets` | Gather the device's statements into blocks of one work-item |
| `outlining`, `modes` | Turn each block into a kernel and its launch |

| On the host IR | |
|---|---|
| `emission` | Writes it, with its guards |
| `checks` | Moves out the guards that the arguments decide |
| `lifetimes` | Drops dead fills, and frees temporaries |
"""
