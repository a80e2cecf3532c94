"""The tangent and the adjoint of one kernel, from its scalar IR. `derivatives` has the interface.

| Towards a form that is easy to differentiate | |
|---|---|
| `lowering`, `primal` | Lower the kernel with rules for what its code would hide, and order the passes below |
| `exits` | Turns `break`, `continue` and `return` into flags |
| `exclusive` | Finds the updates that no two work-items may share |
| `aliasing`, `tapes` | Keep an element in a variable, or else record the loads that follow stores |
| `parts` | Keeps a temporary to the row of a buffer that a launch uses |
| `folds`, `reductions` | Make sums of minima, maxima and products |
| `overflows` | Keeps an exponential's overflow from giving NaN where the result is finite |

| Differentiating | |
|---|---|
| `slopes` | The partial derivatives |
| `activity` | What a derivative flows through, and what is refused |
| `forward` | Tangents |
| `gathers` | The adjoint of a stage whose loops only add up and write |
| `scatters`, `reverse`, `checkpoints` | The adjoint of any stage |
| `hoisting` | Keeps that from repeating a loop that a row shares |
| `plans`, `steps` | Drop what is dead, and declare the kernels |
"""

from krn.compiler.gradients.kernels.derivatives import Derivatives
from krn.compiler.gradients.kernels.steps import Steps

__all__ = ["Derivatives", "Steps"]
