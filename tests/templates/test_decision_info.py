import copy
import pickle
import subprocess
import sys
from contextvars import copy_context
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

import adjudge
from adjudge import InteractiveSession, Policy, capture_decisions
from adjudge.testing import ScriptedModel
from tests.templates.sample_rules import (
    DUPLICATE_TEMPLATE,
    TAGS_TEMPLATE,
    TEAM_TEMPLATE,
    TWO_OUTPUT_TEMPLATE,
    URGENCY_TEMPLATE,
    Opaque,
    Team,
    Triage,
    review_ticket,
)

RECORD_TEMPLATE = ">> Ticket: <ticket>\n[triage: Triage]"
FINGERPRINT_NAMES = ("prompt", "state", "criteria", "config", "request")


class Note(pydantic.BaseModel):
    text: str


@dataclass
class Password:
    text: str

    def get_secret_value(self):
        return self.text


@pytest.fixture(autouse=True)
def _script_nested_answers(model):
    model.script |= {"tags.money": 0.9, "tags.parcels": 0.1, "triage.late": 0.9, "triage.mood": "calm"}


@pytest.fixture
def capture_info(model):
    """Return a function that runs a block, and returns the `DecisionInfo` of its first output."""

    def capture_first_output(block=DUPLICATE_TEMPLATE, ticket="T", **options):
        with InteractiveSession(**{"model": model, **options}) as session, capture_decisions() as capture:
            session.bind(ticket=ticket, Triage=Triage)
            session.execute(block)
        return capture.decisions[0]

    return capture_first_output


def test_decision_info_resolves_innermost_binding(define_query, model):
    def get_probability(name):
        return adjudge.decision_info(name).probability

    shadowing_branch = (
        "> if: `True`:\n  >> Is <ticket> odd? [duplicate: bool]\n  [inner] := `get_probability('duplicate')`"
    )
    model.script = {"Is the ticket odd?": 0.03, "The ticket describes a duplicate charge.": 0.95}
    template = (
        f"[inner] = none\n{DUPLICATE_TEMPLATE}\n{shadowing_branch}\n= `inner, decision_info('duplicate').probability`"
    )

    assert define_query(template, module_globals={"get_probability": get_probability})("T") == (0.03, 0.95)


def test_nested_query_preserves_outer_evidence(define_query, judge, model):
    model.script["duplicate"] = lambda state: 0.98 if state["ticket"] == "outer" else 0.1
    template = f"{DUPLICATE_TEMPLATE}\n= `review('inner'), decision_info('duplicate').probability`"

    assert define_query(template, module_globals={"review": judge.query(review_ticket)})("outer") == (False, 0.98)


def test_session_exposes_only_top_level_evidence(session):
    with capture_decisions() as capture:
        session.execute(f"{DUPLICATE_TEMPLATE}\n> if: `duplicate`:\n  {TEAM_TEMPLATE}")

    assert session.decision_info("duplicate") == capture.decisions[0]
    with pytest.raises(NameError, match="team"):
        session.decision_info("team")


def test_only_outputs_have_evidence(session):
    names = ("ticket", "assigned", "copied")
    session.execute(
        f"{DUPLICATE_TEMPLATE}\n[assigned] = a\n[copied] = `duplicate`\n[infos] = `[*map(decision_info, {names})]`"
    )

    assert session.value("infos") == [*map(session.decision_info, names)] == [None] * 3
    with pytest.raises(NameError, match="missing"):
        session.execute("`decision_info('missing')`")
    with pytest.raises(NameError, match="missing"):
        session.decision_info("missing")


def test_decision_info_outside_template_raises(define_query):
    finished_context = define_query(
        f"{DUPLICATE_TEMPLATE}\n= `copy_context()`", module_globals={"copy_context": copy_context}
    )("T")

    for context in (copy_context(), finished_context):
        with pytest.raises(RuntimeError, match=r"session\.decision_info"):
            context.run(adjudge.decision_info, "duplicate")


def test_record_identifies_call_model_and_line(define_query, query_file):
    with capture_decisions() as capture:
        judgment = define_query("[a] = b\n> if: `True`:\n  >> <ticket> is [angry: Judgment[bool]].\n  = `angry`")("T")

    (info,) = capture.decisions
    assert (info.call_id, info.field_path) == (judgment.decision_id, ("angry",))
    assert (info.provider, info.model, info.source) == ("scripted", "scripted", (str(query_file), 6, 7))


def test_unknown_version_and_source_are_none(judge):
    class UnversionedModel(ScriptedModel):
        def version(self):
            return None

        def answer(self, requests, /):
            return [replace(reply, model=None) for reply in super().answer(requests)]

    namespace = {}
    exec(f'def query(ticket):\n    """kedi\n    {DUPLICATE_TEMPLATE}\n    """', namespace)
    with capture_decisions() as capture:
        judge.query(namespace["query"], model=UnversionedModel({"duplicate": 0.9}))("T")

    assert (capture.decisions[0].model, capture.decisions[0].source) == (None, (None, None, None))


@pytest.mark.parametrize(
    ("overrides", "expected_changes"),
    [
        ({}, set()),
        ({"ticket": "other"}, {"inputs", "prompt", "state", "request"}),
        ({"block": DUPLICATE_TEMPLATE.replace("charge", "fee")}, {"prompt", "criteria", "request"}),
        ({"model": ScriptedModel({"duplicate": 0.95}, name="other")}, {"config", "request"}),
        ({"policy": Policy.of(yes_above=0.8)}, {"config", "request"}),
        ({"threshold": 0.8}, {"config", "request"}),
    ],
)
def test_fingerprints_change_independently(capture_info, overrides, expected_changes):
    baseline_fingerprints, variant_fingerprints = (
        {"inputs": info.inputs} | {name: getattr(info, f"{name}_fingerprint") for name in FINGERPRINT_NAMES}
        for info in (capture_info(), capture_info(**overrides))
    )

    assert {
        name for name in baseline_fingerprints if baseline_fingerprints[name] != variant_fingerprints[name]
    } == expected_changes


def test_composite_output_has_one_record(capture_info):
    tags_info, triage_info = (
        capture_info(f"{block}\nThe writer is [angry: bool].") for block in (TAGS_TEMPLATE, RECORD_TEMPLATE)
    )

    assert tags_info.answers == (
        {"type": "noul", "path": ("tags",), "label": "money", "probability": 0.9},
        {"type": "noul", "path": ("tags",), "label": "parcels", "probability": 0.1},
    )
    assert [(answer["type"], answer["path"]) for answer in triage_info.answers] == [
        ("noul", ("triage", "late")),
        ("choice", ("triage", "mood")),
    ]


@pytest.mark.parametrize(
    ("block", "probability", "expected_fields"),
    [
        (DUPLICATE_TEMPLATE, 0.05, (0.05, 0.1, "<=")),
        (DUPLICATE_TEMPLATE, 0.95, (0.95, 0.9, ">=")),
        (DUPLICATE_TEMPLATE.replace("bool", "Truth"), 0.9, (0.9, 0.9, ">=")),
        (DUPLICATE_TEMPLATE.replace("bool", "Truth"), 0.1, (0.1, 0.1, "<=")),
        *(
            (block, 0, (None, None, None))
            for block in (TEAM_TEMPLATE, URGENCY_TEMPLATE, TAGS_TEMPLATE, RECORD_TEMPLATE)
        ),
    ],
)
def test_only_single_boolean_has_probability_and_threshold(capture_info, model, block, probability, expected_fields):
    model.script["duplicate"] = probability
    info = capture_info(block)

    assert (info.probability, info.threshold, info.comparator) == expected_fields


@pytest.mark.parametrize("probability", [0.2, 0.7])
def test_forced_bool_reports_threshold(capture_info, model, probability):
    model.script["duplicate"] = probability
    info = capture_info(threshold=0.6)

    assert (info.probability, info.threshold, info.comparator) == (probability, 0.6, ">")


def test_record_has_reported_confidence_distribution_and_rubric(capture_info, model):
    model.script["team"] = adjudge.ChoiceAnswer(
        choice="billing", confidence=0.42, probabilities={"billing": 0.7, "delivery": 0.3}
    )
    noul_info, score_info, record_info = map(capture_info, (DUPLICATE_TEMPLATE, URGENCY_TEMPLATE, RECORD_TEMPLATE))
    choice_info = capture_info(TEAM_TEMPLATE, on_uncertain="most_likely")

    assert {(info.confidence, info.distribution, info.rubric) for info in (noul_info, record_info)} == {(None,) * 3}
    assert (choice_info.confidence, choice_info.distribution, choice_info.rubric) == (
        0.42,
        {"billing": 0.7, "delivery": 0.3},
        None,
    )
    assert (score_info.distribution, score_info.rubric) == ({0: 0, 1: 1, 2: 0}, {0: "Low", 1: "Medium", 2: "High"})
    assert set(choice_info.answers[0]) == {"type", "path", "choice", "confidence", "probabilities"}
    assert set(score_info.answers[0]) == {"type", "path", "score", "confidence", "probabilities", "legend"}


@pytest.mark.parametrize(
    ("value", "equal_value", "different_value"),
    [
        ("T", "T", "T "),
        (1, 1, 1.0),
        (1, 1, True),
        ([1, 2], [1, 2], (1, 2)),
        ([1, 2], [1, 2], [2, 1]),
        (["ab", "c"], ["ab", "c"], ["a", "bc"]),
        ({"a": 1, "b": None}, {"b": None, "a": 1}, {"a": None, "b": 1}),
        ({0, 8}, {8, 0}, frozenset({0, 8})),
        (Team.BILLING, Team.BILLING, Team.BILLING.value),
        (date(2020, 1, 2), date(2020, 1, 2), datetime(2020, 1, 2)),
        (time(1), time(1), b"01:00:00"),
        (Decimal("1.5"), Decimal("1.5"), 1.5),
        (UUID(int=1), UUID(int=1), str(UUID(int=1))),
        (Triage(True, "calm"), Triage(True, "calm"), {"late": True, "mood": "calm"}),
        (Note(text="a"), Note(text="a"), Note(text="b")),
    ],
)
def test_inputs_match_by_exact_type_and_value(capture_info, model, value, equal_value, different_value):
    info = capture_info(ticket=value)

    assert (info.matches_inputs(ticket=equal_value), info.matches_inputs(ticket=different_value)) == (True, False)
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, {}, "exactly these names: ticket"),
        ({}, {"ticket": "other", "extra": 1}, "exactly these names"),
        ({"block": ">> <ticket> of <`1`> is [angry: bool]."}, {"ticket": "other"}, "computed"),
        ({"ticket": pydantic.SecretStr("word")}, {"ticket": "other"}, "no fingerprint"),
        ({"ticket": Password("word")}, {"ticket": Password("word")}, "no fingerprint"),
        ({"block": ">> <ticket> is [angry: bool]."}, {"ticket": [object()]}, "no fingerprint"),
    ],
)
def test_incomparable_inputs_raise_value_error(capture_info, options, inputs, message):
    info = capture_info(**options)

    with pytest.raises(ValueError, match=message):
        info.matches_inputs(**inputs)


@pytest.mark.parametrize("statement", ["[ticket] = other", "`ticket.append('b')`"])
def test_evidence_matches_original_input(session, statement):
    session.bind(ticket=["a"])
    session.execute(f"{DUPLICATE_TEMPLATE}\n{statement}")
    info = session.decision_info("duplicate")

    assert info.matches_inputs(ticket=["a"])
    assert not info.matches_inputs(ticket=session.value("ticket"))


def test_input_is_fingerprinted_before_call(capture_info, model):
    ticket = ["a"]
    model.script["duplicate"] = lambda _: ticket.append("b") or 0.9

    assert capture_info(ticket=ticket).matches_inputs(ticket=["a"])


@pytest.mark.parametrize(
    "statement",
    [
        *("[duplicate] = `True`", "[duplicate] := `True`", "`duplicate = duplicate`", "`duplicate |= True`", None),
        *("[other] = `(duplicate := True)`", "> if: `True`:\n  [duplicate] := `True`"),
        "```\ndef set_duplicate():\n    global duplicate\n    duplicate = True\n```\n`set_duplicate()`",
    ],
)
def test_write_clears_only_target_evidence(session, statement):
    session.execute(TWO_OUTPUT_TEMPLATE)
    earlier_info = session.decision_info("duplicate")
    session.execute(statement) if statement else session.bind(duplicate=True)

    assert (session.value("duplicate"), session.decision_info("duplicate")) == (True, None)
    assert session.decision_info("angry").call_id == earlier_info.call_id
    session.execute(DUPLICATE_TEMPLATE)
    assert session.decision_info("duplicate").call_id != earlier_info.call_id


MUTATION_CASES = [
    (TAGS_TEMPLATE, "tags", "tags.append('parcels')"),
    (TAGS_TEMPLATE, "tags", "tags[0] = 'parcels'"),
    (RECORD_TEMPLATE, "triage", "triage.late = False"),
    (RECORD_TEMPLATE, "triage", "triage.late = 1"),
]


@pytest.mark.parametrize(("block", "name", "mutation"), MUTATION_CASES)
def test_mutated_output_has_no_evidence(session, block, name, mutation):
    session.bind(Triage=Triage)
    session.execute(block)
    assert session.decision_info(name) is not None

    session.execute(f"`{mutation}`")

    assert session.decision_info(name) is None


def test_earlier_record_is_unchanged(session):
    session.bind(ticket=["a"])
    session.execute(TAGS_TEMPLATE)
    info = session.decision_info("tags")
    original_state = copy.deepcopy(info), repr(info)

    session.execute(f"`ticket.append('b')`\n`tags.clear()`\n[tags] := `[]`\n{TAGS_TEMPLATE}")

    assert (info, repr(info)) == original_state
    assert session.decision_info("tags") != info


def test_new_policy_does_not_reevaluate_answer(session, model, tmp_path):
    session.execute(DUPLICATE_TEMPLATE.replace("bool", "Truth"))
    strict_options = {"policy": Policy.of(yes_above=0.99), "model": model}
    adjudge.configure(**strict_options)

    for checked_session in (session, InteractiveSession.load(session.dump(tmp_path / "s.json"), **strict_options)):
        assert (checked_session.value("duplicate"), checked_session.decision_info("duplicate").threshold) == (True, 0.9)
    assert len(model.requests) == 1


def test_fingerprints_are_versioned_and_stable_across_processes(capture_info):
    script = (
        "from adjudge import *; from adjudge.testing import *; from tests.templates.sample_rules import *\n"
        "session = InteractiveSession(model=ScriptedModel({'duplicate': 0.95, 'angry': 0.05}))\n"
        "session.bind(ticket={'words': {*'secret'}}); session.execute(TWO_OUTPUT_TEMPLATE)\n"
        "print(session.decision_info('duplicate'))"
    )
    command = [sys.executable, "-c", script]
    stdout = subprocess.check_output(command, text=True, cwd=__file__.rpartition("tests")[0])
    info = capture_info(TWO_OUTPUT_TEMPLATE, {"words": {*"secret"}})

    for fingerprint in (info.inputs["ticket"], *(getattr(info, f"{name}_fingerprint") for name in FINGERPRINT_NAMES)):
        assert fingerprint.startswith("adjudge-v1:sha256:")
        assert fingerprint in stdout


def test_record_omits_input_text(capture_info):
    for block in (DUPLICATE_TEMPLATE, TEAM_TEMPLATE, URGENCY_TEMPLATE, ">> <`ticket`> is [angry: bool]."):
        info = capture_info(block, "Swordfish")
        assert b"Swordfish" not in pickle.dumps(info) + repr(info).encode()


def test_unsupported_input_has_no_fingerprint(capture_info):
    class Text(str):
        pass

    cyclic_list = []
    cyclic_list.append(cyclic_list)
    for value in (Opaque(), [Opaque()], {Opaque(): 1}, Text("T"), cyclic_list):
        with pytest.raises(ValueError, match="no fingerprint"):
            capture_info().matches_inputs(ticket=value)
    secret = pydantic.SecretStr("word")
    assert capture_info(ticket=secret).inputs == {"ticket": None}
    with pytest.raises(ValueError, match="no fingerprint"):
        capture_info(ticket=secret).matches_inputs(ticket=secret)
