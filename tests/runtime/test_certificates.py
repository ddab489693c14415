import pickle
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from adjudge import Judge, Policy, RuleError, means
from adjudge.models.local import LocalModel
from adjudge.testing import ScriptedModel
from tests.cli.shell import Shell

REFUND_SENTENCE = "The customer asks for a refund."
# The output of `adjudge certify` when the default model was deberta-v3-base-zeroshot-v2.0.
RELEASED_POLICY_TEXT = (Path(__file__).parents[1] / "stored/v1-embedded-policy.json").read_text()
FAST_VERSION = f"local/{LocalModel('local-fast', multilingual=False).version()}"


def create_policy(**certificate_fields):
    rule_policy = Policy.from_json(RELEASED_POLICY_TEXT).rules["refund"]
    certificate = replace(rule_policy.certificate, **certificate_fields)
    return Policy(rules={"refund": rule_policy.attach_certificate(certificate)})


def get_rule_error(model, policy, **options):
    with Judge(model, policy=policy, **options) as judge, pytest.raises(RuleError) as exc_info:
        judge.given("Please refund my order.").when(means(REFUND_SENTENCE).named("refund")).run()
    return exc_info.value


def test_library_rejects_previous_default_model():
    error = get_rule_error("local-fast", Policy.from_json(RELEASED_POLICY_TEXT))

    assert "the embedded model has changed" in str(error)
    assert str(error).endswith(
        "adjudge certify SAMPLE_FILE --column body --rules RULES_FILE --label refund=LABEL_COLUMN "
        "--max-error 0.2 --model local-fast --out POLICY_FILE"
    )
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_printed_command_renews_certificate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")
    rows = [f"Please refund order {index}.,yes\nHow do I reset password {index}?,no\n" for index in range(15)]
    Path("SAMPLE_FILE").write_text("body,LABEL_COLUMN\n" + "".join(rows))
    Path("policy.json").write_text(RELEASED_POLICY_TEXT)
    adjudge = Shell(capsys)
    command = f"run SAMPLE_FILE --format csv --column body --name refund --when {shlex.quote(REFUND_SENTENCE)}"

    mismatch_result = adjudge(f"{command} --policy policy.json")
    renewal_result = adjudge(mismatch_result.err.splitlines()[-1].replace("adjudge ", "", 1))

    assert (mismatch_result.exit_code, mismatch_result.out) == (2, "")
    assert "the embedded model has changed" in mismatch_result.err
    assert renewal_result.exit_code == 0, renewal_result.err
    assert adjudge(f"{command} --policy policy.json").exit_code == 0


@pytest.mark.parametrize(
    ("certified_version", "version", "reason"),
    [
        (FAST_VERSION, FAST_VERSION.replace("-int8", "-multilingual-int8"), "multilingual models were installed"),
        (FAST_VERSION.replace("-int8", "-multilingual-int8"), FAST_VERSION, "adjudge download --multilingual"),
        ("local/learned-339fb74a2bc8-982d3349", "local/learned-339fb74a2bc8-00000000", "embedded model has changed"),
    ],
    ids=["multilingual installed", "multilingual missing", "learned"],
)
def test_mismatch_error_has_reason_and_command(certified_version, version, reason):
    model = ScriptedModel({"refund": 0.99}, name=version.removeprefix("local/"))
    model.provider = "local"

    message = str(get_rule_error(model, create_policy(models=(certified_version,))))

    assert reason in message
    assert "adjudge certify" in message


def test_other_embedded_model_is_not_reported_as_change():
    policy = create_policy(models=(f"local/{LocalModel().version()}",))

    assert "Name the model that you certified" in str(get_rule_error("local-fast", policy))


def test_previous_default_escalation_model_is_rejected():
    policy = create_policy(escalates_to="local/deberta-v3-base-zeroshot-v2.0")

    message = str(get_rule_error("local-fast", policy, escalate_to="local"))

    assert "the embedded model has changed" in message
    assert "--model local-fast --escalate-to local " in message
