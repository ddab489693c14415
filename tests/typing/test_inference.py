import subprocess
import sys
from pathlib import Path

SOURCE_PATH = Path(__file__).with_name("inference.py")


def test_mypy_infers_types_and_rejects_misuse():
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/typing"]
    command = [sys.executable, "-m", "mypy", *options, SOURCE_PATH]

    result = subprocess.run(command, cwd=SOURCE_PATH.parents[2], capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stdout + result.stderr
