"""Pure functions that decide who runs what and which boxes move. Nothing here allocates or communicates."""
