"""Overwrite protection for output files, and the exit codes for incomplete output."""

import shlex
from pathlib import Path

import pytest

from adjudge import Policy

RULE_FLAGS = "--column body --when Refund?"
COMMANDS_BY_OUTPUT_NAME = {
    "out.csv": f"run in.csv {RULE_FLAGS} --out",
    "out.xlsx": f"run in.csv {RULE_FLAGS} --out",
    "out.json": f"certify in.csv {RULE_FLAGS} --label truth --max-error 0.15 --out",
    "out.html": f"grade in.csv {RULE_FLAGS} --label truth --report",
}


@pytest.fixture(autouse=True)
def _write_input_file(adjudge, server):
    Path("in.csv").write_text("body,truth\n" + "".join(f"money {index},yes\nhello {index},no\n" for index in range(30)))


@pytest.mark.parametrize("file_name", COMMANDS_BY_OUTPUT_NAME)
def test_edited_output_requires_overwrite(adjudge, server, file_name):
    command = f"{COMMANDS_BY_OUTPUT_NAME[file_name]} {file_name} --no-cache"
    assert (adjudge(command).exit_code, adjudge(command).exit_code) == (0, 0)
    Path(file_name).write_bytes(edited_content := Path(file_name).read_bytes() + b" ")
    server.requests.clear()

    result = adjudge(command)

    assert (result.exit_code, server.requests, Path(file_name).read_bytes()) == (2, [], edited_content)
    assert "--overwrite" in result.err
    assert adjudge(f"{command} --overwrite").exit_code == 0


def test_unrelated_file_requires_overwrite(adjudge):
    Path("out.csv").write_text("unrelated")

    assert (adjudge(f"run in.csv {RULE_FLAGS} --out out.csv").exit_code, Path("out.csv").read_text()) == (
        2,
        "unrelated",
    )


def test_output_is_recognised_from_another_directory(adjudge, monkeypatch):
    adjudge(f"run in.csv {RULE_FLAGS} --out out.csv")
    Path("other").mkdir()
    monkeypatch.chdir("other")

    assert adjudge(f"run ../in.csv {RULE_FLAGS} --out ../out.csv").exit_code == 0


def test_edit_during_run_is_preserved(adjudge, server):
    def edit_output(request):
        Path("out.csv").write_text("edited")

    server.responder = edit_output

    result = adjudge(f"run in.csv {RULE_FLAGS} --out out.csv")

    [saved_path] = Path().glob("out.*.csv")
    assert (result.exit_code, Path("out.csv").read_text()) == (3, "edited")
    assert saved_path.name in result.err
    assert len(saved_path.read_text().splitlines()) == 61


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("file_name", ["out.csv", "out.json", "out.html"])
@pytest.mark.parametrize("input_name", ["in.csv", "rules.py", "policy.json", "custom.db", ".adjudge/cache.db"])
def test_input_cannot_be_output(adjudge, file_name, input_name, create_link):
    Path("rules.py").write_text("rules = {'refund': 'Refund?'}")
    Path("policy.json").write_text(Policy().to_json())
    flags = "--column body --rules rules.py --policy policy.json --ledger custom.db"
    adjudge(f"run in.csv {flags} --sample 1")
    create_link(Path(file_name), input_name)

    result = adjudge(f"{COMMANDS_BY_OUTPUT_NAME[file_name].replace(RULE_FLAGS, flags)} {file_name} --overwrite")

    assert (result.exit_code, "is the input file" in result.err) == (2, True)


def test_options_file_cannot_be_output(adjudge):
    Path("options.csv").write_text("billing\nbugs\n")

    result = adjudge(
        "run in.csv --column body --choose Which? --options-file options.csv --out options.csv --overwrite"
    )

    assert (result.exit_code, Path("options.csv").read_text()) == (2, "billing\nbugs\n")


@pytest.mark.parametrize("argument", ["'No key is set.'", "0", "1"])
def test_exit_in_rules_file_exits_2(adjudge, argument):
    Path("rules.py").write_text(f"import sys\nsys.exit({argument})")

    result = adjudge("run in.csv --column body --rules rules.py")

    assert (result.exit_code, f"Line 2: SystemExit: {shlex.split(argument)[0]}" in result.err) == (2, True)


@pytest.mark.parametrize("argument", ["'stop'", "0", "1"])
def test_exit_in_predicate_exits_3(adjudge, argument):
    Path("rules.py").write_text(f"import sys\nrules = {{'a': lambda row: sys.exit({argument})}}")

    result = adjudge("run in.csv --column body --rules rules.py --out out.csv")

    assert (result.exit_code, Path("out.csv").exists(), "rules.py, line 2" in result.err) == (3, False, True)


@pytest.mark.parametrize("code", ["bytearray(1 << 62)", "rules = {'a': lambda row: bytearray(1 << 62)}"])
def test_memory_error_exits_3(adjudge, code):
    Path("rules.py").write_text(code)

    result = adjudge("run in.csv --column body --rules rules.py")

    assert (result.exit_code, "Out of memory" in result.err) == (3, True)


def test_headerless_file_requires_flag(adjudge):
    Path("in.csv").write_text("I want my money back\nHello there\n")

    result = adjudge("run in.csv --when Refund?")

    assert (result.exit_code, "--no-header" in result.err) == (2, True)
    assert adjudge("run in.csv --when Refund? --no-header").get_column("answer") == [True, False]


@pytest.mark.parametrize(
    ("file_name", "template"),
    [("big.txt", "{}"), ("big.csv", 'id,body\n1,"{}"'), ("big.json", '["{}"]'), ("big.jsonl", '"{}"')],
)
def test_oversized_row_is_rejected(adjudge, file_name, template):
    Path(file_name).write_text(template.format("x" * 16_000_001))

    result = adjudge(f"run {file_name} --when Refund?")

    assert (result.exit_code, "16,000,000 characters" in result.err) == (2, True)
