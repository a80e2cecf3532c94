"""From a scheduled nest to the loops that each thread runs, as IR with lanes."""
