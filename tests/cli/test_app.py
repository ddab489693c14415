import subprocess
import sys
from pathlib import Path


def test_download_prints_model_directory(adjudge):
    assert Path(adjudge("download --json").json["folder"]).is_dir()
    assert adjudge("download --model typesafe/jev-latest").exit_code == 2


def test_help_imports_no_slow_module():
    slow_modules = {"onnxruntime", "numpy", "tokenizers", "sqlalchemy", "sqlite3", "pyarrow", "narwhals", "httpx2"}
    program = "import sys; from adjudge.cli import main; main(['--help']); print(*sys.modules)"

    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)

    assert "Usage: adjudge" in process.stdout
    assert not slow_modules & set(process.stdout.split())


def test_unquoted_argument_error_has_hint(adjudge, tickets):
    result = adjudge("run tickets.csv --column body --when Asks for money")

    assert (result.exit_code, '"for money". Put quotes' in result.err) == (2, True)


def test_help_is_complete_and_grouped(adjudge):
    assert "..." not in adjudge("--help").out.partition("Commands:")[2]
    command_options, _, shared_options = adjudge("learn --help").out.partition("Options:")[2].partition("Input:")
    assert ("--out" in command_options, "--model" in command_options, "Model:" in shared_options) == (True, False, True)
