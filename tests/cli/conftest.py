import json
from pathlib import Path
from typing import NamedTuple

import pytest

from krn.cli.main import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run `krn` in this process, in `tmp_path`, and check its exit status. `source` becomes k.krn."""
    monkeypatch.chdir(tmp_path)

    def run(*words, source=None, status=0):
        if source is not None:
            Path("k.krn").write_text(source, "utf-8")
        with pytest.raises(SystemExit) as leaving:
            main([part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])])
        ended = Ended(leaving.value.code or 0, *capsys.readouterr())
        assert ended.status == status, ended.out + ended.err
        return ended

    return run
