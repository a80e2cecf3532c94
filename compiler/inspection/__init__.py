"""The inspector of the inspector-executor method: a slice of a kernel that lists what its indices from data touch.

| File | Job |
|---|---|
| `touches.py` | Marks the accesses to list, and finds the values that cannot be known before the launch |
| `slicing.py` | Cuts a body down to what its touches need |
| `levels.py` | Says which accessors can be inspected, and orders the touches that need others' elements |
| `recording.py` | Makes a kernel of one level |
"""
