"""How the terms of a `reduce` are combined, so that a float result does not depend on who runs which work-item."""
