"""Random kernels, and a reference interpreter to judge the back ends by. Run `python -m fuzz --help` in tests/."""
