"""What the fuzzer reports."""


class FindingError(Exception):
    """A program shrinks for as long as it gives a finding of the same `kind`."""

    def __init__(self, kind, detail=""):
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self):
        return f"{self.kind}: {self.detail}"


def require(holds, kind, detail=""):
    if not holds:
        raise FindingError(kind, detail)
