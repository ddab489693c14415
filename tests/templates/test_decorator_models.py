import sys
from dataclasses import replace

import pytest

import adjudge
from adjudge import InteractiveSession, ModelError
from adjudge.judge import get_default_judge
from adjudge.testing import ScriptedModel
from tests.templates.sample_rules import TWO_OUTPUT_TEMPLATE, review_ticket

DUPLICATE_TICKET, PASSWORD_TICKET = "The same invoice was charged twice.", "How do I change my password?"


def test_kedi_example_runs_on_hosted_model(server):
    @adjudge.query(adapter="pydantic", model="typesafe/jev-latest")
    def review_duplicate(ticket: str) -> bool:
        """kedi
        >> It is [duplicate: bool] that <ticket> describes a duplicate charge.
        = `duplicate`
        """

    with adjudge.capture_decisions() as capture:
        assert review_duplicate(DUPLICATE_TICKET) is True
    get_default_judge().close()

    (info,), (request,) = capture.decisions, server.requests
    assert (info.field_path, info.probability, info.threshold) == (("duplicate",), 0.95, 0.9)
    assert (info.provider, info.model, info.source.path) == ("typesafe", "jev-1.14.0", __file__)
    assert request.state == {"ticket": DUPLICATE_TICKET}
    assert request.questions["duplicate"]["instructions"] == "The ticket describes a duplicate charge."


def test_hosted_model_requires_key_but_no_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    monkeypatch.delitem(sys.modules, "adjudge.templates.generative", raising=False)
    decorator = adjudge.query(adapter="pydantic", model="typesafe/jev-latest")
    hosted_review = decorator(review_ticket)
    assert hosted_review(DUPLICATE_TICKET) is True
    get_default_judge().close()
    with pytest.raises(adjudge.InputError, match="pydantic-ai extra"):
        adjudge.query(model="test")(review_ticket)(DUPLICATE_TICKET)

    monkeypatch.delenv("TYPESAFE_API_KEY")
    adjudge.configure()

    with pytest.raises(ModelError, match="TYPESAFE_API_KEY"):
        decorator(review_ticket)(DUPLICATE_TICKET)


@pytest.mark.parametrize("on_uncertain", ["raise", "most_likely"])
def test_refused_question_raises_model_error(on_uncertain):
    class RefusingModel(ScriptedModel):
        def answer(self, requests, /):
            return [
                replace(reply, answers={"duplicate": reply.answers["duplicate"]}, refused=("angry",))
                for reply in super().answer(requests)
            ]

    model = RefusingModel({"duplicate": 0.95, "angry": 0.95})
    with InteractiveSession(model=model, on_uncertain=on_uncertain) as session:
        session.bind(ticket=DUPLICATE_TICKET)
        with pytest.raises(ModelError, match="angry"):
            session.execute(TWO_OUTPUT_TEMPLATE)
        with pytest.raises(NameError):
            session.value("duplicate")


@pytest.fixture(scope="module")
def embedded_judge():
    with adjudge.Judge() as judge:
        yield judge


def test_embedded_model_requires_no_key(embedded_judge):
    query = embedded_judge.query(review_ticket)
    with adjudge.capture_decisions() as capture:
        assert query(DUPLICATE_TICKET) is True

    assert query(PASSWORD_TICKET) is False
    (info,) = capture.decisions
    assert (info.provider, info.field_path) == ("local", ("duplicate",))
    assert info.probability > info.threshold == 0.9


def test_embedded_model_answers_choices_scales_and_labels(embedded_judge):
    @embedded_judge.query(on_uncertain="most_likely")
    def triage_email(email):
        """kedi
        >> <email> is about [topic: Literal["billing", "delivery", "privacy"]].
        The writer is [mood: Annotated[float, Rubric(["happy", "calm", "angry"])]].
        <email> mentions [tags: list[Literal["a refund", "a parcel", "a password"]]].
        = `topic, mood, tags`
        """

    angry_result = triage_email("This is outrageous! My parcel is three weeks late. I demand a refund.")
    happy_result = triage_email("Thank you so much, the new invoices look wonderful!")

    assert (angry_result[0], happy_result[0]) == ("delivery", "billing")
    assert happy_result[1] < 1 < angry_result[1]
    assert (angry_result[2], happy_result[2]) == (["a refund", "a parcel"], [])
