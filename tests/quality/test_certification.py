import pytest

from adjudge import Fixture, InputError, Judge, Ledger, Policy, RuleError, choose_from, means, predicate
from adjudge.testing import ScriptedModel

REFUND_RULE = means("It asks for a refund.").named("refund")


def create_model(name="small", model_type=ScriptedModel):
    return model_type({"refund": lambda state: float(str(state).split()[1])}, name=name)


def create_fixtures(*groups):
    """Create fixtures from (row_count, probability, label) groups."""
    return [
        Fixture(f"row {probability} {label} {index}", label)
        for row_count, probability, label in groups
        for index in range(row_count)
    ]


REFUND_FIXTURES = create_fixtures((100, 0.97, True), (100, 0.03, False), (20, 0.55, False), (20, 0.45, True))


class TrainedModel(ScriptedModel):
    def has_learned_from(self, state):
        return state == REFUND_FIXTURES[0].subject


@pytest.fixture
def policy():
    return Judge(create_model()).certify(REFUND_RULE, REFUND_FIXTURES, max_error=0.05).policy


def test_certified_policy_applies_and_is_traced(policy):
    judge = Judge(create_model(), policy=Policy.from_json(policy.to_json()))

    judgment = judge.given("row 0.97").when(REFUND_RULE).run()

    assert judgment.value is True
    assert policy.certificates["refund"].id in judgment.explain()
    assert judge.given("row 0.55").when(REFUND_RULE).run().status == "uncertain"


def test_certificate_rejects_changed_setup(policy):
    for judge, rule, subject in [
        (Judge(create_model()), means("It wants money back.").named("refund"), "row 0.97"),
        (Judge(create_model()), REFUND_RULE & "It is rude.", "row 0.97"),
        (Judge(create_model()), REFUND_RULE, {"body": "0.97"}),
        (Judge(create_model("newer")), REFUND_RULE, "row 0.97"),
        (Judge(create_model(), escalate_to=create_model("big")), REFUND_RULE, "row 0.97"),
    ]:
        with pytest.raises(RuleError, match=r"(?i)certify again"):
            judge.given(subject).when(rule).with_policy(policy).run()


def test_predicate_only_certificate_rejects_model_answers():
    rule = predicate(lambda text: "True" in text) | (predicate(lambda text: "new" in text) & REFUND_RULE)
    judge = Judge(create_model())
    policy = judge.certify(rule, REFUND_FIXTURES, max_error=0.05).policy

    with pytest.raises(RuleError, match="predicates decided"):
        judge.given("new 0.97").when(rule).with_policy(policy).run()


@pytest.mark.parametrize("replacement", [('"max_error": 0.05', '"max_error": 0.01'), ('"no_below"', '"no_belo"')])
def test_edited_policy_file_is_rejected(policy, replacement):
    with pytest.raises(InputError):
        Policy.from_json(policy.to_json().replace(*replacement))


@pytest.mark.parametrize(
    ("fixtures", "reason"),
    [
        (create_fixtures((3, 0.97, True), (297, 0.03, False)), "use min_recall="),
        (create_fixtures((300, 0.03, False)), "Every label is the same"),
        (create_fixtures((150, 0.8, True), (150, 0.2, False)), "uncertain"),
        (create_fixtures((3, 0.97, True), (3, 0.03, False)) * 100, "6 distinct"),
        (create_fixtures((90, 0.97, True), (30, 0.97, False), (90, 0.03, False), (30, 0.03, True)), "may not help"),
    ],
)
def test_refusal_has_reason_and_no_policy(fixtures, reason):
    certificate = Judge(create_model()).certify(REFUND_RULE, fixtures, max_error=0.05)

    assert not certificate.certified
    assert reason in certificate.reason
    with pytest.raises(RuleError):
        _ = certificate.policy


def test_repeated_error_counts_each_time():
    judge, mislabelled_fixtures = Judge(create_model()), create_fixtures((1, 0.97, False))

    assert judge.certify(REFUND_RULE, REFUND_FIXTURES + mislabelled_fixtures, max_error=0.05).certified
    assert not judge.certify(REFUND_RULE, REFUND_FIXTURES + mislabelled_fixtures * 60, max_error=0.05).certified


def test_training_rows_are_rejected():
    judge = Judge(create_model(model_type=TrainedModel))

    assert "learned from 1 of" in judge.certify(REFUND_RULE, REFUND_FIXTURES, max_error=0.05).reason


def test_rare_event_is_certified_by_recall():
    judge = Judge(create_model())
    fixtures = create_fixtures((40, 0.3, True), (900, 0.03, False))

    policy = judge.certify(REFUND_RULE, fixtures, min_recall=0.9).policy

    assert judge.given("row 0.3").when(REFUND_RULE).with_policy(policy).run().value is True
    assert judge.given("row 0.03").when(REFUND_RULE).with_policy(policy).run().value is False


def test_no_true_verdict_adds_caveat():
    fixtures = create_fixtures((200, 0.03, False), (50, 0.6, True), (50, 0.6, False))

    assert "true for no row" in str(Judge(create_model()).certify(REFUND_RULE, fixtures, max_error=0.05))


def test_choice_is_certified_by_confidence():
    team_rule = choose_from(["a", "b"], by="Which?").named("team")
    high_confidence, low_confidence = {"a": 0.99, "b": 0.01}, {"a": 0.8, "b": 0.2}
    judge = Judge(ScriptedModel({"team": lambda state: high_confidence if "True" in state else low_confidence}))
    fixtures = [Fixture(fixture.subject, "a" if fixture.expected else "b") for fixture in REFUND_FIXTURES]

    assert judge.certify(team_rule, fixtures, max_error=0.05).coverage == 0.5


def test_certificate_covers_both_cascade_stages():
    judge = Judge(create_model(), escalate_to=ScriptedModel({"refund": lambda state: "True" in state}, name="big"))

    certificate = judge.certify(REFUND_RULE, REFUND_FIXTURES, max_error=0.05)

    assert (certificate.coverage, certificate.error) == (1, 0)
    assert judge.given("row 0.45 True").when(REFUND_RULE).with_policy(certificate.policy).run().value is True
    with pytest.raises(RuleError, match="escalating"):
        Judge(create_model(), policy=certificate.policy).given("row 0.97").when(REFUND_RULE).run()


def test_what_if_overrides_certificate_only_by_name(policy, tmp_path):
    with (
        Judge(create_model(), policy=policy, ledger=tmp_path / "ledger.db") as judge,
        Ledger(tmp_path / "ledger.db") as ledger,
    ):
        judgment = judge.given("row 0.55").when(REFUND_RULE).run()

        result = ledger.what_if(yes_above=0.52)
        assert (result.changed, result.held) == (0, 1)
        assert ledger.what_if(yes_above=0.52, rule="refund").changed == 1
        assert ledger.why(judgment.decision_id).flips[0].to == 0.55
        assert ledger.verify().ok


@pytest.mark.parametrize("goal", [{}, {"max_error": 5}, {"max_error": 0.05, "confidence": 0.05}])
def test_invalid_goal_sends_no_request(goal):
    model = create_model()
    with pytest.raises(InputError):
        Judge(model).certify(REFUND_RULE, REFUND_FIXTURES, **goal)
    assert model.requests == []


def test_old_certificate_allows_certifying_new_model(policy):
    assert Judge(create_model("newer"), policy=policy).certify(REFUND_RULE, REFUND_FIXTURES, max_error=0.05).certified


def test_old_certificate_allows_certifying_new_wording(policy):
    reworded_rule = means("It wants money back.").named("refund")

    assert Judge(create_model(), policy=policy).certify(reworded_rule, REFUND_FIXTURES, max_error=0.05).certified


def test_what_if_matches_certificate_by_wording(policy, tmp_path):
    with Judge(create_model(), ledger=tmp_path / "ledger.db", policy=Policy.of(yes_above=0.999)) as judge:
        for rule in (REFUND_RULE, means("It wants money back.").named("refund")):
            judge.given("row 0.97").when(rule).run()
    strict_policy = policy.override(yes_above=0.999)

    with Ledger(tmp_path / "ledger.db") as ledger:
        assert (ledger.what_if(strict_policy).total, ledger.what_if(strict_policy).changed) == (2, 1)


def test_skip_learned_certifies_other_rows():
    judge = Judge(create_model(model_type=TrainedModel))

    certificate = judge.certify(REFUND_RULE, REFUND_FIXTURES, max_error=0.05, skip_learned=True)

    assert (certificate.certified, certificate.learned, certificate.labels) == (True, 1, len(REFUND_FIXTURES) - 1)


def test_unset_column_options_accept_fixtures():
    assert Judge(create_model()).grade(REFUND_RULE, REFUND_FIXTURES, owner=None, columns=None).total == len(
        REFUND_FIXTURES
    )


def test_column_option_with_fixtures_is_rejected():
    with pytest.raises(InputError, match="owner= names a column"):
        Judge(create_model()).grade(REFUND_RULE, REFUND_FIXTURES, owner="email")
    with pytest.raises(TypeError, match="unexpected keyword argument 'ownr'"):
        Judge(create_model()).grade(REFUND_RULE, REFUND_FIXTURES, ownr=None)
