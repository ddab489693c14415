import html
import random
import re
import sqlite3
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Event

import pytest

from adjudge import AdjudgeError, Ledger, ModelError, Policy, scale
from adjudge.core.errors import StorageError
from adjudge.core.questions import NoulAnswer, Passage
from adjudge.ledger.reviews import ReviewRequest
from adjudge.server.viewer.app import BackgroundJobs
from adjudge.testing import ScriptedModel
from harness.serve_process import wait_until
from tests.server.viewer.sample_ledger import (
    REFUND,
    RULES,
    TICKETS,
    extract_text,
    get_decision_path,
    record_run,
    start_viewer,
)


def create_tickets(ticket_count):
    """Create tickets, half with two-decimal probabilities, so that some equal a threshold."""
    rng = random.Random(0)
    return [
        {"id": f"T{index}", "body": f"ticket {index}.", "probability": round(rng.random(), 2 + index % 2)}
        for index in range(ticket_count)
    ]


def extract_subjects(page):
    return re.findall(r'class="stretched-link"[^>]*>([^<]*)<', page)


def wait_for_result(viewer, path):
    while 'http-equiv="refresh"' in (page := viewer.client.get(path).text):
        pass
    return extract_text(page)


def test_pages_support_both_databases(ledger_location):
    record_run(ledger_location)
    record_run(ledger_location, policy=Policy.of(yes_above=0.75))
    with start_viewer(ledger_location) as viewer:
        assert viewer.get_text("").count("4 decisions") == 2
        assert "true 1 false 1 uncertain 2" in viewer.get_text("runs/previous")
        assert "1 of 4 verdicts would change" in viewer.get_text("runs/previous/thresholds?rule=compound&yes_above=0.8")
        assert "Could I perhaps be repaid?" in viewer.get_text(get_decision_path(ledger_location, "likely"))
        assert "Verified 8 records" in wait_for_result(viewer, "verify?head=")
        comparison_text = wait_for_result(viewer, "compare?first=previous&second=last")
        assert "1 of 4 subjects changed The runs differ in: policy." in comparison_text
        for query, expected_subjects in {
            "run=last": ["certain", "closed", "likely", "tied"],
            "run=previous&rule=refund&status=uncertain": ["likely", "tied"],
            "run=last&text=MONEY": ["certain"],
            "run=last&text=über": ["tied"],
            "verdict=bugs&since=2020-01-01": ["closed", "closed"],
            "subject=certain&text=&before=2999-01-01": ["certain", "certain"],
            "before=2020-01-01": [],
            "since=2999-01-01": [],
            "text=%25": [],
            "text=%00": [],
        }.items():
            assert sorted(extract_subjects(viewer.client.get(f"decisions?{query}").text)) == expected_subjects, query


def test_decision_shows_decisive_leaves_flips_and_reviews(viewer, ledger_path):
    record_run(ledger_path)
    path = get_decision_path(ledger_path, "likely")
    with Ledger(ledger_path) as ledger:
        ledger.add_reviews([ReviewRequest(path.partition("/")[2], "refund", True)])
    text = viewer.get_text(path)

    assert "asks for a refund. decisive uncertain" in text
    assert "threatens to leave. false" in text
    assert "It would be true with yes_above at 0.8 , not 0.9." in text
    assert "Reviews refund is true" in text


def test_short_circuited_decision_shows_skipped_nodes(viewer, ledger_path):
    record_run(ledger_path, rules={"compound": RULES["compound"]})
    text = viewer.get_text(get_decision_path(ledger_path, "closed"))

    assert "is_open code decisive false any of not needed" in text
    assert "threatens to leave. not asked" in text
    assert "Predicates determined this decision" in text


def test_escalated_decision_shows_both_answers(viewer, ledger_path):
    escalation_model = ScriptedModel({"refund": NoulAnswer(0.99, Passage("be repaid", 2, 3))}, name="large")
    record_run(ledger_path, rules={"refund": REFUND}, escalate_to=escalation_model)
    page = viewer.client.get(get_decision_path(ledger_path, "likely")).text

    assert re.search(r"First stage scripted uncertain .* 0\.80.* Escalated to \S*large true final", extract_text(page))
    assert "Deciding passage, 2 of 3" in page
    assert "<mark>be repaid</mark>" in page
    assert "1 more would need an answer" in viewer.get_text("runs/last/thresholds?yes_above=0.98")


def test_search_by_decision_id_redirects(viewer, ledger_path):
    record_run(ledger_path)
    path = get_decision_path(ledger_path, "certain")

    assert str(viewer.client.get(f"decisions?text=+{path.partition('/')[2]}").url) == viewer.root_url + path


def test_threshold_preview_matches_what_if(viewer, ledger_path):
    tickets = create_tickets(260)
    probabilities = {ticket["body"]: ticket["probability"] for ticket in tickets}
    script = {
        "urgency": lambda body: [probabilities[body], (1 - probabilities[body]) / 2, (1 - probabilities[body]) / 2]
    }
    record_run(ledger_path, tickets, RULES | {"urgency": scale("How urgent?", ["low", "mid", "high"])}, script)
    with Ledger(ledger_path) as ledger:
        for rule, thresholds in [
            ("refund", {"yes_above": 0.57, "no_below": 0.29}),
            ("refund", {"yes_above": 1, "no_below": 0}),
            ("refund", {"yes_above": 0.95, "no_below": 0.95}),
            ("team", {"choice_confidence": 0.14}),
            ("team", {"choice_confidence": 0.9}),
            ("urgency", {"score_confidence": 0.28}),
        ]:
            expected_change_count = ledger.what_if(rule=rule, **thresholds).changed
            page = viewer.client.get("runs/last/thresholds", params={"rule": rule, **thresholds}).text
            assert expected_change_count > 0
            assert f"{expected_change_count} of 260 verdicts would change" in extract_text(page)
    for query in ("rule=compound", "rule=refund&yes_above=0.855"):
        assert "only the latest 200 of 260 verdicts" in viewer.get_text(f"runs/last/thresholds?{query}")


@pytest.mark.parametrize(("text", "match_count"), [("ticket", 600), ("ticket 7.", 1)])
def test_search_pagination_is_complete(viewer, ledger_path, monkeypatch, text, match_count):
    monkeypatch.setattr("adjudge.ledger.queries.TIME_LIMIT_SECONDS", 0)
    record_run(ledger_path, create_tickets(600), {"refund": REFUND})
    pages = [viewer.client.get("decisions", params={"text": text})]
    while next_link := re.search(r'rel="next"[^>]* href="([^"]*)"', pages[-1].text):
        pages.append(viewer.client.get(pages[0].url.join(html.unescape(next_link[1]))))
    subjects = [subject for page in pages for subject in extract_subjects(page.text)]

    assert len(subjects) == len(set(subjects)) == match_count
    assert f"Searched the latest {50 if match_count > 1 else 250} of 600 records" in pages[0].text
    assert "Searched to the oldest" in pages[-1].text


def test_missing_ledger_is_not_created(viewer, ledger_path):
    assert "No ledger yet" in viewer.get_text("")
    assert not Path(ledger_path).exists()

    record_run(ledger_path)
    assert "No decision matches" in viewer.get_text("decisions?text=zebra")
    assert "A comparison requires two runs" in viewer.get_text("compare")


def test_erased_decision_is_reported(viewer, ledger_path):
    record_run(ledger_path, TICKETS[:1])
    path = get_decision_path(ledger_path, "certain")
    with Ledger(ledger_path) as ledger:
        ledger.erase(subject="certain")

    assert "was erased on" in viewer.get_text(path, 404)
    assert "No runs to show" in viewer.get_text("")
    assert "No decisions to show" in viewer.get_text("decisions")
    assert re.search(rf"{path[-36:]} .*record 1 Erased on .* by record 2", viewer.get_text("erased"))


def test_search_by_subject_id_links_to_decisions(viewer, ledger_path):
    record_run(ledger_path)
    (link_path,) = re.findall(r'id="subject" href="[^"]*/([^"]*)"', viewer.client.get("decisions?text=tied").text)

    assert extract_subjects(viewer.client.get(link_path).text) == ["tied"]
    assert "subject's id." not in viewer.get_text("decisions?text=money")


def test_failed_decision_shows_error(viewer, ledger_path):
    with suppress(AdjudgeError):
        record_run(ledger_path, TICKETS[:1], {"refund": REFUND}, {"refund": ModelError("The server is down.")})
    text = viewer.get_text(get_decision_path(ledger_path, "certain"))

    assert "refund failed The server is down." in text
    assert "Intended model input I want my money back" in text
    assert "1 failed" in viewer.get_text("")
    assert "no answer to the rule" in viewer.get_text("runs/last/thresholds", 404)


def test_invalid_parameter_is_reported(viewer, ledger_path):
    record_run(ledger_path)
    for path, message in {
        "runs/nowhere": 'There is no run "nowhere"',
        "decisions?since=Tuesday": "got 'Tuesday'",
        "decisions?status=maybe": "must be one of decided, uncertain, failed",
        "decisions?below=x": "must be an integer",
        "runs/last/thresholds?yes_above=high": "must be a number",
        "runs/last/thresholds?yes_above=nan": "from 0 to 1",
        "runs/last/thresholds?yes_above=0.05": "is above yes_above",
    }.items():
        assert message in viewer.get_text(path, 400)
    assert "64 hexadecimal digits" in wait_for_result(viewer, "verify?head=abc")
    assert "no such page" in viewer.get_text("nowhere", 404)


def test_verify_reports_modified_record(viewer, ledger_path):
    record_run(ledger_path)
    with closing(sqlite3.connect(ledger_path)) as connection, connection:
        connection.execute("UPDATE records SET content = '{}' WHERE seq = 3")

    assert re.search(r"Not verified .*ecord 3", wait_for_result(viewer, "verify?head="))
    assert "Record 3 is corrupted" in viewer.get_text("decisions", 503)


def test_background_job_runs_once_without_blocking(viewer, ledger_path, monkeypatch):
    record_run(ledger_path)
    release_event, calls, original_verify = Event(), [], Ledger.verify

    def verify_after_release(ledger, head):
        calls.append(head)
        release_event.wait()
        return original_verify(ledger, head)

    monkeypatch.setattr(Ledger, "verify", verify_after_release)
    assert "Verifying…" in viewer.get_text("verify?head=")
    assert "4 decisions" in viewer.get_text("")
    release_event.set()
    assert "Verified 4 records" in wait_for_result(viewer, "verify?head=")
    assert calls == [None]


def test_unretrieved_job_result_expires(ledger_path, monkeypatch):
    monkeypatch.setattr("adjudge.server.viewer.app._RESULT_TTL_SECONDS", 0)
    jobs, calls = BackgroundJobs(lambda: Ledger(ledger_path)), []

    def run_job(ledger):
        calls.append(ledger)
        return "result"

    def has_job_restarted():
        assert jobs.poll_result("key", run_job) is None
        return len(calls) > 1

    wait_until(has_job_restarted)


def test_job_reports_ledger_close_error():
    @contextmanager
    def open_ledger():
        yield None
        raise StorageError("The ledger cannot be closed.")

    jobs = BackgroundJobs(open_ledger)

    with pytest.raises(StorageError, match="cannot be closed"):
        wait_until(lambda: jobs.poll_result("key", lambda _: "result"))
