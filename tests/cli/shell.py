"""Run `adjudge` command lines in tests, and capture their output."""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass

from adjudge.cli import main


@dataclass
class CommandResult:
    exit_code: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)

    def get_column(self, name):
        return [row[name] for row in self.rows]


class Shell:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, command_line):
        self._capsys.readouterr()
        exit_code = main(shlex.split(command_line))
        return CommandResult(exit_code, *self._capsys.readouterr())

    @staticmethod
    def start_process(command_line, **options):
        """Start `command_line` in a subprocess."""
        return subprocess.Popen([sys.executable, "-m", "adjudge", *shlex.split(command_line)], **options)
