import pytest

from krn.runtime.compiled.specialization import Specialization


@pytest.fixture
def tiled(monkeypatch):
    """The names of the pipelines whose code has been asked for."""
    names, compiled = [], Specialization.compiled

    def noting(self, *arguments):
        names.extend([self.signature.name] * self.signature.name.endswith("_tiled"))
        return compiled(self, *arguments)

    monkeypatch.setattr(Specialization, "compiled", noting)
    return names
