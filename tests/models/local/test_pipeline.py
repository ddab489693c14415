import pytest

from adjudge.core.errors import ModelError, ModelUnavailable
from adjudge.core.questions import NoulQuestion
from adjudge.models.base import CancellationToken, Request
from adjudge.models.local.pipeline import score_requests
from adjudge.models.local.scoring import QuestionScorer

QUESTION = NoulQuestion("The customer asks for a refund.")


@pytest.fixture
def run_pipeline(fast_model):
    def run_requests(requests, create_steps=QuestionScorer.compute_answer):
        return score_requests(requests, fast_model._stage_router, fast_model._model_pool, create_steps)

    return run_requests


def test_identical_pairs_are_counted_once_per_request(run_pipeline):
    single, repeated = run_pipeline([Request("Hi.", {"a": QUESTION}), Request("Hi.", {"a": QUESTION, "b": QUESTION})])

    assert len(single.token_count_by_input) == 1
    assert repeated.token_count_by_input == single.token_count_by_input
    assert repeated.values["a"] == repeated.values["b"]


def test_cancellation_between_jobs_affects_only_its_request(run_pipeline):
    cancellation = CancellationToken()
    text = "The lamp broke. Please refund my order."

    def create_steps(scorer):
        yield from scorer.compute_logits()
        cancellation.cancel()
        return (yield from scorer.compute_answer())

    cancelled, completed = run_pipeline(
        [Request(text, {"q": QUESTION}, cancellation), Request(text, {"q": QUESTION})], create_steps
    )

    assert isinstance(cancelled.error, ModelError)
    assert (completed.error, list(completed.values)) == (None, ["q"])


def test_unavailable_model_fails_every_request(run_pipeline):
    def create_steps(scorer):
        yield from scorer.compute_logits()
        raise ModelUnavailable("The second stage cannot be loaded.")

    with pytest.raises(ModelUnavailable):
        run_pipeline([Request("Hi.", {"q": QUESTION})], create_steps)
