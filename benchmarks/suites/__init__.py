"""Each module here is a suite: its docstring describes it, and `SUITE` lists its cases and peers."""
