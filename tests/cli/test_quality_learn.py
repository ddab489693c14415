import csv
from pathlib import Path

import pytest

from adjudge.models.learned import LearnedModel
from adjudge.models.local import LocalModel
from tests.training_data import create_rows, get_labels

WHEN_FLAG = '--when "This is a case for Unit 7."'
LEARN_COMMAND = f"learn orders.csv --column text {WHEN_FLAG} --label flagged --out model"


@pytest.fixture(autouse=True)
def _write_orders(adjudge, monkeypatch):
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")
    with Path("orders.csv").open("w", newline="") as file:
        table = [
            (text, get_labels(category)["flagged"], get_labels(category)["desk"]) for text, category in create_rows()
        ]
        csv.writer(file).writerows([("text", "flagged", "desk"), *table])
    Path("new.txt").write_text("Please send me ten oranges.\nPlease send me ten saws.\n")


def test_learned_directory_is_usable_as_model(adjudge, server):
    result = adjudge(f"{LEARN_COMMAND} --json")

    assert result.exit_code == 0
    assert result.json["before"]["accuracy"] < 0.9 < result.json["accuracy"]
    assert adjudge(f"run new.txt {WHEN_FLAG} --model local/model").get_column("answer") == [True, False]
    assert adjudge("download --model local/model --json").json["model"].startswith("learned-")
    assert server.requests == []


def test_fast_model_is_retained_as_base(adjudge, monkeypatch):
    assert adjudge(f"{LEARN_COMMAND} --model local-fast").exit_code == 0
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")
    assert adjudge(f"{LEARN_COMMAND}-2").exit_code == 0

    assert {LearnedModel(name).base_model.version() for name in ("model", "model-2")} == {
        LocalModel("local-fast").version()
    }


def test_several_rules_are_learned_together(adjudge):
    Path("rules.toml").write_text(
        '[a]\nwhen = "This is a case for Unit 7."\n[b]\nchoose = "Which desk?"\noptions = ["north", "south", "west"]'
    )

    result = adjudge(
        "learn orders.csv --column text --rules rules.toml --label a=flagged --label b=desk --out m --json"
    )

    assert list(result.json["rules"]) == ["a", "b"]
    assert adjudge("run new.txt --rules rules.toml --model local/m").get_column("b_best") == ["north", "south"]


def test_from_reviews_uses_corrected_labels(adjudge, server):
    adjudge(f"run orders.csv --column text {WHEN_FLAG} --out judged.csv")
    adjudge("review judged.csv --label answer=flagged")

    result = adjudge("learn --from-reviews --out model --json")

    assert (result.exit_code, result.json["total"]) == (0, 54)
    assert adjudge(f"run new.txt {WHEN_FLAG} --model local/model").get_column("answer") == [True, False]


def test_answer_column_is_rejected_as_label(adjudge, server):
    adjudge(f"run orders.csv --column text {WHEN_FLAG} --out judged.csv")

    result = adjudge(f"learn judged.csv --column text {WHEN_FLAG} --label answer --out model")

    assert (result.exit_code, "a model's answers" in result.err) == (2, True)


@pytest.mark.parametrize("flag", ["--model typesafe/jev-latest", "--escalate-to typesafe/jev-latest", "--base-url {}"])
def test_hosted_model_is_rejected(adjudge, server, flag):
    result = adjudge(f"{LEARN_COMMAND} {flag.format(server.url)}")

    assert (result.exit_code, "never calls another model" in result.err) == (2, True)
    assert not Path("model").exists()


def test_training_rows_are_reported_and_skippable(adjudge):
    adjudge(LEARN_COMMAND)
    held_out_lines = [
        f"Please send me {index} {product}.,{label}"
        for index in range(20)
        for product, label in [("oranges", "yes"), ("saws", "no")]
    ]
    Path("new.csv").write_text("\n".join([*Path("orders.csv").read_text().splitlines()[:2], *held_out_lines]))
    flags = f"--column text {WHEN_FLAG} --label flagged --model local/model"

    assert "learned from 1 of these rows" in adjudge(f"grade new.csv {flags}").out
    result = adjudge(f"certify new.csv {flags} --max-error 0.3")
    assert (result.exit_code, "Row 2." in result.out, "--skip-learned" in result.err) == (1, True, True)
    certificate = adjudge(f"certify new.csv {flags} --max-error 0.3 --skip-learned --json").json
    assert (certificate["certified"], certificate["labels"], certificate["learned"]) == (True, 40, 1)
    assert adjudge(f"certify orders.csv {flags} --max-error 0.3 --skip-learned").exit_code == 1
    assert "local/model" in adjudge(f"run new.txt {WHEN_FLAG} --model model").err


def test_invalid_device_is_rejected(adjudge):
    result = adjudge(f"{LEARN_COMMAND} --device tpu")

    assert (result.exit_code, "cpu or cuda" in result.err, Path("model").exists()) == (2, True, False)


def test_help_omits_rejected_flags(adjudge):
    help_text = adjudge("learn --help").out

    assert ("--device" in help_text, "--base-url" in help_text, "--escalate-to" in help_text) == (True, False, False)


def write_corrections(adjudge, column):
    texts = [f"I want a refund for order {index}." for index in range(12)] + [
        f"Where is shop {index}?" for index in range(12)
    ]
    Path("t.txt").write_text("\n".join(texts))
    adjudge('run t.txt --when "The customer asks for a refund." --yes-above 0.5 --no-below 0.5 --out o.csv')
    with Path("o.csv").open() as file:
        rows = [{column: ""} | row for row in csv.DictReader(file)]
    for row in rows[:6] + rows[-6:]:
        row[column] = "no" if "refund" in row["text"] else "yes"
    with Path("o.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def test_corrections_only_column_is_rejected(adjudge):
    write_corrections(adjudge, "truth")

    result = adjudge('learn o.csv --column text --when "The customer asks for a refund." --label truth --out model')

    assert (result.exit_code, "misclassified" in result.err, Path("model").exists()) == (2, True, False)


def test_corrections_only_reviews_are_rejected(adjudge):
    write_corrections(adjudge, "answer")
    adjudge("review o.csv --label answer")

    result = adjudge("learn --from-reviews --out model")

    assert (result.exit_code, "--checked" in result.err, Path("model").exists()) == (2, True, False)
    adjudge("review o.csv --label answer --checked")
    assert adjudge("learn --from-reviews --out model --json").json["total"] == 24


@pytest.mark.parametrize("command", [LEARN_COMMAND, f"grade orders.csv --column text {WHEN_FLAG} --label flagged"])
def test_terminal_shows_progress(adjudge, monkeypatch, command):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    assert "0/54" in adjudge(command).err
