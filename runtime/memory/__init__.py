"""The memory behind buffers, and the copies and messages that plans ask for."""
