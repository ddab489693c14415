import random
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum
from uuid import UUID

import pytest

from adjudge import InputError, Judge, Ledger
from adjudge.core.errors import ErasureUnfinished
from adjudge.core.questions import NoulAnswer, Passage
from adjudge.testing import ScriptedModel
from tests.core.sample_answers import quote_last_sentence
from tests.ledger.sample_rules import (
    REFUND_RULE,
    TICKETS,
    create_ledger_judge,
    get_subject_ids,
    judge_tickets,
    open_sql_executor,
)

SECRETS = (b"zebra", b"CASE-", b"zoe@example.com")


def find_secrets(directory):
    return {(path.name, secret) for path in directory.iterdir() for secret in SECRETS if secret in path.read_bytes()}


@pytest.fixture
def state_directory(tmp_path):
    """Create a ledger and a cache with enough rows, of varied lengths, to split SQLite pages."""
    rng = random.Random(0)
    tickets = [
        (f"CASE-{index}", "zoe@example.com", f"{index} " + "zebra " * rng.choice([3, 100, 2000]))
        if index % 7 == 0
        else (f"B-{index}", f"{index}@example.com", f"{index} " + "horse " * rng.choice([3, 100, 500]))
        for index in range(1500)
    ]
    model = ScriptedModel({"refund": lambda text: NoulAnswer(0.95, Passage(text[:1500], 1, 2))})
    with Judge(model, cache=tmp_path / "cache.db", ledger=tmp_path / "ledger.db") as judge:
        judge_tickets(judge, tickets)
    assert find_secrets(tmp_path) == {("cache.db", b"zebra"), *(("ledger.db", secret) for secret in SECRETS)}
    return tmp_path


def test_erase_leaves_no_bytes_after_directory_move(state_directory, tmp_path_factory):
    state_directory = state_directory.rename(tmp_path_factory.mktemp("destination") / "moved")
    with Ledger(state_directory / "ledger.db") as ledger:
        assert ledger.erase(owner="zoe@example.com").erased == 215
        assert find_secrets(state_directory) == set()
        assert (ledger.verify().ok, ledger.runs()[0].decisions) == (True, 1285)
    assert b"horse" in (state_directory / "cache.db").read_bytes()


def test_erase_removes_supporting_sentence(ledger_location, tmp_path):
    model = ScriptedModel({"refund": quote_last_sentence})
    tickets = [("CASE-1", "zoe@example.com", "Hello. A zebra."), ("B-1", "bob@example.com", "Hello. A horse.")]
    with Judge(model, cache=tmp_path / "cache.db", ledger=ledger_location) as judge:
        judge_tickets(judge, tickets)
    assert ("cache.db", b"zebra") in find_secrets(tmp_path)

    with Ledger(ledger_location) as ledger:
        assert '"supporting_sentence":{"text":"A zebra."' in "".join(ledger.export())
        ledger.erase(owner="zoe@example.com")
        exported_text = "".join(ledger.export())
        assert ledger.verify().ok

    assert "zebra" not in exported_text
    assert '"supporting_sentence":{"text":"A horse."' in exported_text
    assert find_secrets(tmp_path) == set()
    assert b"A horse." in (tmp_path / "cache.db").read_bytes()


@pytest.mark.parametrize("quote_text", [lambda text: NoulAnswer(0.95, Passage(text, 1, 2)), quote_last_sentence])
def test_erase_evicts_unrecorded_quotes(state_directory, quote_text):
    model = ScriptedModel({"refund": quote_text})
    with Judge(model, cache=state_directory / "cache.db") as judge:
        judge.given("The zebra again, in a run that was killed.").when(REFUND_RULE).run()

    with Ledger(state_directory / "ledger.db") as ledger:
        ledger.erase(owner="zoe@example.com")

    assert find_secrets(state_directory) == set()
    assert b"horse" in (state_directory / "cache.db").read_bytes()


@pytest.mark.parametrize("locked_file_name", ["ledger.db", "cache.db"])
def test_open_reader_leaves_erasure_unfinished(state_directory, locked_file_name, monkeypatch):
    monkeypatch.setattr("adjudge.storage.sqlite._CHECKPOINT_TIMEOUT_SECONDS", 0)
    with (
        Ledger(state_directory / "ledger.db") as ledger,
        open_sql_executor(str(state_directory / locked_file_name)) as execute_sql,
    ):
        execute_sql("BEGIN")
        execute_sql("SELECT * FROM sqlite_master").fetchall()
        with pytest.raises(ErasureUnfinished, match=locked_file_name):
            ledger.erase(owner="zoe@example.com")
        execute_sql("COMMIT")

        assert ledger.erase(owner="zoe@example.com").erased == 215
        assert find_secrets(state_directory) == set()
        assert ledger.verify().ok


def test_erase_clears_every_table(judge, ledger, ledger_location):
    judge_tickets(judge)
    erased_id = ledger.why(subject="T-4").decision_id

    assert ledger.erase(owner="BOB@example.com ").erased == 2
    with open_sql_executor(ledger_location) as execute_sql:
        table_dump = str([execute_sql(f"SELECT * FROM {table}").fetchall() for table in ("records", "verdicts")])
    assert [fragment for fragment in ("ann@", "bob@", "T-3", "fine_print", "No number") if fragment in table_dump] == [
        "ann@"
    ]
    assert ledger.verify().ok
    with pytest.raises(InputError, match="was erased on"):
        ledger.why(erased_id)


def test_id_or_date_erases_only_matches(judge, ledger):
    judge_tickets(judge, TICKETS[:2])
    cutoff_time = datetime.now(UTC)
    judge_tickets(judge, [(None, None, TICKETS[0][2]), *TICKETS[2:]])

    assert ledger.erase(ledger.why(subject="T-3").decision_id).erased == 1
    assert vars(ledger.erase(before=cutoff_time)).items() >= {"erased": 2, "same_text": 1}.items()
    assert set(get_subject_ids(ledger.log())) == {None, "T-4"}


def test_erase_retains_same_text_of_other_subjects(judge, ledger):
    for subject, owner in [(None, None), ("T-1", None), ("T-1", "Zoe\u0308"), ("T-2", "Bob"), ("T-3", None)]:
        judge_tickets(judge, [(subject, owner, "Thanks, 0.5")])

    result = ledger.erase(owner="Zo\u00eb")
    assert (result.erased, result.same_text, get_subject_ids(ledger.log())) == (2, 3, [None, "T-2", "T-3"])


@dataclass
class Ticket:
    id: int
    email: str
    title: str
    body: str


def test_erase_matches_other_projections_of_object(judge, ledger):
    tickets = [Ticket(1, "zoe@example.com", "Zebra 0.9", "Hi 0.5"), Ticket(2, "", "Horse 0.9", "Hi 0.5")]
    judge.each(tickets).seen_as(lambda ticket: ticket.title).where(REFUND_RULE).run()
    for ticket in tickets:
        judge.given(ticket).seen_as(lambda ticket: ticket.body).when(REFUND_RULE).run()
    identified_subject = judge.given(tickets[0]).identified_by(
        lambda ticket: ticket.id, owner=lambda ticket: ticket.email
    )
    identified_subject.seen_as(lambda ticket: ticket.body).when(REFUND_RULE).run()

    assert ledger.erase(owner="zoe@example.com").erased == 3
    assert [decision.state for decision in ledger.log()] == ["Horse 0.9", "Hi 0.5"]


def test_copy_without_row_key_is_reported(judge, ledger):
    copy_id = judge.given(TICKETS[0][2]).when(REFUND_RULE).run().decision_id
    judge_tickets(judge)

    with pytest.raises(ErasureUnfinished) as exc_info:
        ledger.erase(owner="ann@example.com")

    assert (exc_info.value.erased, exc_info.value.decision_ids) == (2, (copy_id,))
    assert ledger.erase(owner="ann@example.com", possible_copies="erase").erased == 1
    assert set(get_subject_ids(ledger.log())) == {"T-3", "T-4"}
    assert ledger.verify().ok


def test_rejected_erasure_changes_nothing(judge, ledger):
    judge_tickets(judge)
    head = ledger.head()

    for selection in ({}, {"owner": ""}, {"subject": "T-"}, {"subject": "T-1", "owner": "bob@example.com"}):
        with pytest.raises(InputError):
            ledger.erase(**selection)
    assert ledger.erase(subject="T-1", confirm=lambda decision_count: False).erased == 0
    assert ledger.head() == head


def test_erase_evicts_memory_cache(ledger_location, ledger):
    with create_ledger_judge(ledger_location, cache=True) as judge:
        ledger.erase(judge.given("0.95").when(REFUND_RULE).run().decision_id)

        assert not judge.given("0.95").when(REFUND_RULE).run().evidence.requests[0].cached


@pytest.mark.parametrize("identifier", [0, 77, 77.0, UUID(int=7), Enum("Tenant", {"ACME": "acme"}, type=str).ACME])
def test_any_id_type_matches_in_why_and_erase(judge, ledger, identifier):
    judge_tickets(judge, [(identifier, identifier, "Mine, 0.95"), TICKETS[0]])

    assert ledger.why(subject=identifier).decision.state == "Mine, 0.95"
    assert ledger.erase(owner=identifier).erased == 1
    assert get_subject_ids(ledger.log()) == ["T-1"]


@pytest.mark.parametrize("caches", [["~/other.db"], "~/other.db"])
def test_erase_expands_cache_paths(tmp_path, monkeypatch, caches):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    model = ScriptedModel({"refund": lambda text: NoulAnswer(0.95, Passage(text, 1, 2))})
    for options in ({"cache": "~/other.db"}, {"ledger": tmp_path / "ledger.db"}):
        with Judge(model, **options) as judge:
            judge_tickets(judge, [("CASE-1", "zoe@example.com", "A zebra.")])
    assert ("other.db", b"zebra") in find_secrets(tmp_path)

    with Ledger(tmp_path / "ledger.db") as ledger:
        ledger.erase(owner="zoe@example.com", caches=caches)

    assert find_secrets(tmp_path) == set()
