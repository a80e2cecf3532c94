"""The adjoint of a stage whose loops only add up and write, as the gathers and folds that one would write by hand.

| | |
|---|---|
| `graph`, `facts`, `sums` | A dataflow graph over index variables, what is known of those, and sums under guards |
| `building` | From a stage to a graph |
| `pullback` | Reverse mode on it |
| `inversion`, `padding` | Solve each load's indices for its variables |
| `cuts` | Chooses what gets a temporary |
| `targets`, `changes` | The cotangents of what the stage loads, and of what it changes |
| `repairs` | Keeps products plain, and mends the elements where a dropped term made a NaN |
| `adjoint`, `results`, `launches`, `early`, `emission` | Put the results in order, into launches, and into IR |
"""

from krn.compiler.gradients.kernels.gathers.adjoint import gather
from krn.compiler.gradients.kernels.gathers.graph import UnsuitedError

__all__ = ["UnsuitedError", "gather"]
