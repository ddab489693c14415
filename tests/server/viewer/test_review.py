import html
import os
import re

import pytest

from adjudge import Fixture, Judge, Ledger
from adjudge.testing import ScriptedModel
from tests.server.viewer.sample_ledger import REFUND, RULES, TICKETS, extract_text, record_run, start_viewer

REFUND_RULES = {"refund": REFUND}


def create_tickets(uncertain_count, decided_count):
    probabilities = [0.5] * uncertain_count + [0.97] * decided_count
    return [
        {"id": f"t{index}", "body": f"Ticket t{index}.", "probability": probability}
        for index, probability in enumerate(probabilities)
    ]


def extract_form_actions(page):
    return [html.unescape(action) for action in re.findall(r'formaction="([^"]+)"', page.text)]


def submit_form(viewer, action, **headers):
    origin = viewer.root_url.removesuffix(f"{viewer.credentials.root_path}/")
    return viewer.client.post(origin + action, headers={"origin": origin, **headers})


def review_all_rows(viewer, path="review"):
    """Answer yes to every row. Return the ticket indexes in queue order, and the text of the final page."""
    page, indexes = viewer.client.get(path), []
    while extract_form_actions(page):
        indexes.append(int(re.search(r"Ticket t(\d+)", page.text)[1]))
        page = submit_form(viewer, extract_form_actions(page)[0])
    return indexes, extract_text(page.text)


def read_reviews(ledger_path):
    with Ledger(ledger_path) as ledger:
        return {decision.subject: ledger.why(decision.decision_id).reviews for decision in ledger.log()}


def test_queue_mixes_uncertain_rows_and_audit_sample(ledger_location):
    record_run(ledger_location, create_tickets(15, 200), REFUND_RULES)
    with start_viewer(ledger_location) as viewer:
        assert viewer.client.get("review").text == viewer.client.get("review").text
        indexes, final_text = review_all_rows(viewer)

    audit_indexes = [index for index in indexes if index >= 15]
    assert sorted(set(indexes) - set(audit_indexes)) == list(range(15))
    assert 3 <= len(audit_indexes) <= 45
    assert indexes != sorted(indexes)
    assert len(indexes) == len(set(indexes))
    assert f"{len(indexes)} of {len(indexes)} reviewed All reviewed" in final_text
    saved_reviews = {
        subject: [(review.label, review.is_audit) for review in reviews]
        for subject, reviews in read_reviews(ledger_location).items()
    }
    assert saved_reviews == {f"t{index}": [(True, index >= 15)] * (index in indexes) for index in range(215)}
    with Ledger(ledger_location) as ledger:
        assert ledger.verify().ok


@pytest.mark.parametrize("rule", RULES)
def test_page_is_independent_of_model_answer(viewer, ledger_path, rule):
    sources = set()
    for probability in (0.03, 0.5, 0.97):
        record_run(ledger_path, [{"id": "one", "body": "Ticket body", "probability": probability}])
        source = viewer.client.get(f"review?rule={rule}").text
        assert "Ticket body" in source
        sources.add(re.sub(r"[0-9a-f-]{36}|run of [^<]+", "", source))

    assert len(sources) == 1


def test_model_answer_is_shown_only_after_review(viewer, ledger_path):
    record_run(ledger_path, TICKETS[:1], REFUND_RULES)
    yes_action, no_action = extract_form_actions(viewer.client.get("review"))
    decision_id = re.search(r"review/([^?]+)", yes_action)[1]

    assert "0.97" not in viewer.get_text(f"review?answered={decision_id}&decision_id={decision_id}")
    text = extract_text(submit_form(viewer, no_action).text)
    assert "was an audit The model disagreed" in text
    assert "P(yes) 0.97" in text


def test_partitions_cover_large_run(viewer, ledger_path, monkeypatch):
    monkeypatch.setattr("adjudge.ledger.reviews.PARTITION_SIZE", 4)
    record_run(ledger_path, create_tickets(8, 0), REFUND_RULES)

    first_indexes, final_text = review_all_rows(viewer)
    assert "4 of 4 reviewed, in part 1 of 2 This part is done" in final_text
    second_indexes, final_text = review_all_rows(viewer, "review?part=2")
    assert sorted(first_indexes + second_indexes) == list(range(8))


def test_queue_is_per_rule_and_skips_reviewed_and_erased_rows(viewer, ledger_path):
    record_run(ledger_path)
    with Ledger(ledger_path) as ledger:
        ledger.review(ledger.why(subject="tied").decision_id, "refund", True)
        ledger.erase(subject="certain")

    assert "1 of 3 reviewed" in viewer.get_text("review?rule=refund")
    assert "Über the invoice" not in viewer.get_text("review?rule=refund")
    assert "0 of 3 reviewed" in viewer.get_text("review?rule=team")
    assert 'This run has no rule "other"' in viewer.get_text("review?rule=other", 404)


def test_grading_run_is_skipped(viewer, ledger_path):
    def record_grading_run():
        with Judge(ScriptedModel({"refund": 0.5}), ledger=ledger_path) as judge:
            judge.grade(REFUND, [Fixture("A labelled row", True)])

    record_grading_run()
    assert "No run to review" in viewer.get_text("review")
    record_run(ledger_path, TICKETS[:1])
    record_grading_run()
    assert "I want my money back" in viewer.get_text("review")


def test_short_circuited_run_has_empty_queue(viewer, ledger_path):
    record_run(ledger_path, TICKETS[-1:], {"compound": RULES["compound"]})

    assert "Nothing to review" in viewer.get_text("review")


def test_invalid_or_cross_origin_review_is_not_saved(viewer, ledger_path):
    record_run(ledger_path, TICKETS[:1], REFUND_RULES)
    yes_action = extract_form_actions(viewer.client.get("review"))[0]

    assert submit_form(viewer, yes_action, origin="http://example.com").status_code == 403
    assert submit_form(viewer, yes_action, cookie="adjudge=invalid").status_code == 403
    assert viewer.client.get(yes_action.removeprefix(viewer.credentials.root_path)).status_code == 404
    for invalid_answer in ("2", "-1", "yes", ""):
        assert submit_form(viewer, yes_action.replace("answer=0", f"answer={invalid_answer}")).status_code == 400
    assert read_reviews(ledger_path) == {"certain": ()}


def test_read_only_ledger_reports_unsaved_review(viewer, ledger_path, monkeypatch):
    record_run(ledger_path, TICKETS[:1], REFUND_RULES)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # File permissions do not apply to root.
    response = submit_form(viewer, extract_form_actions(viewer.client.get("review"))[0])

    assert response.status_code == 503
    assert "Your answer was not saved Reviews require a writable ledger" in extract_text(response.text)
    assert read_reviews(ledger_path) == {"certain": ()}
