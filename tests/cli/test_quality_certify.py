from pathlib import Path

import pytest

from harness.fake_server import FakeServer

RULE_FLAGS = '--column body --when "Refund?" --name refund'
CERTIFY_COMMAND = f"certify l.csv {RULE_FLAGS} --label truth --max-error 0.15 --out p.json --json"


@pytest.fixture(autouse=True)
def _write_labels(adjudge, server):
    examples = [("money", "yes"), ("hello", "no"), ("maybe", "no")]
    rows = "".join(f"{word} {index},x,{label}\n" for index in range(30) for word, label in examples)
    Path("l.csv").write_text(f"body,other,truth\n{rows}")


def test_policy_applies_only_to_certified_setup(adjudge, server):
    assert adjudge(CERTIFY_COMMAND).json["certified"] is True
    run_command = f"run l.csv {RULE_FLAGS} --policy p.json"

    assert adjudge(run_command).get_column("refund")[:2] == [True, False]
    for changed_command in (
        run_command.replace("body", "other"),
        run_command.replace("Refund?", "Money?"),
        f"{run_command} --yes-above 0.5",
    ):
        assert adjudge(changed_command).exit_code == 2
    assert "--rule" in adjudge("what-if --yes-above 0.99").out
    server.version = "jev-9.0.0"
    result = adjudge(run_command)
    assert (result.exit_code, "Name the model that you certified" in result.err) == (2, True)


def test_refusal_exits_1_without_policy(adjudge):
    result = adjudge(CERTIFY_COMMAND.replace("0.15", "0.02"))

    assert (result.exit_code, result.json["certified"], result.json["policy"]) == (1, False, None)
    assert not Path("p.json").exists()


@pytest.mark.parametrize("status", ["uncertain", "decided"])
def test_labels_selected_by_status_are_rejected(adjudge, status):
    adjudge(f"run l.csv {RULE_FLAGS} --out o.csv")
    header, *rows = Path("o.csv").read_text().splitlines()
    labelled_rows = [row if status in row else row.replace(",yes,", ",,").replace(",no,", ",,") for row in rows]
    Path("l.csv").write_text("\n".join([header, *labelled_rows]))

    result = adjudge(CERTIFY_COMMAND.replace("--name refund", ""))

    assert result.exit_code == 1
    assert "random sample" in result.json["reason"]


def test_several_rules_share_one_policy(adjudge):
    Path("r.toml").write_text('[a]\nwhen = "Refund?"\n[b]\nwhen = "Money?"\n')
    input_arguments = "l.csv --column body --rules r.toml"

    assert (
        adjudge(f"certify {input_arguments} --label a=truth --label b=truth --max-error 0.15 --out p.json").exit_code
        == 0
    )
    assert adjudge(f"run {input_arguments} --policy p.json").exit_code == 0
    assert adjudge(f"run l.csv {RULE_FLAGS} --policy p.json").exit_code == 0


def test_cascade_is_certified_from_flags(adjudge):
    with FakeServer(answers=lambda state, _: 0.99 if "money" in state else 0.01) as fallback_server:
        cascade_flags = f"--escalate-to big --escalate-base-url {fallback_server.url}"

        assert adjudge(f"{CERTIFY_COMMAND} {cascade_flags}").json["coverage"] == 1
        assert adjudge(f"run l.csv {RULE_FLAGS} --policy p.json {cascade_flags}").get_column("refund")[:3] == [
            True,
            False,
            False,
        ]
        assert adjudge(f"run l.csv {RULE_FLAGS} --policy p.json").exit_code == 2


def test_goal_accepts_percentage(adjudge):
    assert adjudge(CERTIFY_COMMAND.replace("0.15", "14%")).json["goal"]["max_error"] == 0.14
    for invalid_flag in ("--max-error 5", "--max-error few", ""):
        result = adjudge(CERTIFY_COMMAND.replace("--max-error 0.15", invalid_flag))
        assert (result.exit_code, "--max-error" in result.err, "5%" in result.err) == (2, True, True)


def test_min_recall_applies_only_to_conditions(adjudge):
    Path("r.toml").write_text('[a]\nwhen = "Refund?"\n[b]\nchoose = "Who?"\noptions = ["y", "x"]\n')
    command = "certify l.csv --column body --rules r.toml --label a=truth --label b=other --min-recall 0.7"

    certificates = adjudge(f"{command} --max-error 0.15 --json").json["rules"]

    assert [certificates[key]["goal"]["min_recall"] for key in "ab"] == [0.7, None]
    assert '"b" takes only --max-error' in adjudge(command).err


def test_printed_flags_apply_policy(adjudge):
    with FakeServer(answers=lambda state, _: 0.99 if "money" in state else 0.01) as fallback_server:
        result = adjudge(f"{CERTIFY_COMMAND} --escalate-to big --escalate-base-url {fallback_server.url}")
        flags = result.err.rpartition("columns with: ")[2]

        assert adjudge(f"run l.csv {RULE_FLAGS} {flags}").get_column("refund")[:3] == [True, False, False]
