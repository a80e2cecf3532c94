"""Runs each peer in its own process, and reports the times."""
