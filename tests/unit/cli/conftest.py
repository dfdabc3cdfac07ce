import shlex
from collections import namedtuple

import pytest

from rowmax.cli import main, opt

Result = namedtuple("Result", "status out err")


class Tool:
    """Runs a command line in this process. An exception that would be a traceback fails the test."""

    def __init__(self, entry, capsys):
        self._entry, self._capsys = entry, capsys

    def run(self, line):
        try:
            status = self._entry(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return Result(status, *self._capsys.readouterr())

    def __call__(self, line):
        result = self.run(line)
        assert result.status == 0, result.err
        return result.out

    def refuses(self, line, message, status=1):
        result = self.run(line)
        assert result.status == status and message in result.err, result


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Tool(main.main, capsys)


@pytest.fixture
def rowmax_opt(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Tool(opt.main, capsys)
