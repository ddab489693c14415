import gc
import os
import pickle
import platform
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from frozendict import frozendict

from adjudge.core.errors import ModelError
from adjudge.core.questions import ChoiceQuestion, NoulQuestion, ScoreQuestion
from adjudge.models.base import CancellationToken, Reply, Request
from adjudge.models.local import LocalModel
from adjudge.models.local.artifacts import SMALL_REPOSITORY

REFUND_QUESTIONS = {"q": NoulQuestion("The customer asks for a refund.")}
MIXED_QUESTIONS = {
    **REFUND_QUESTIONS,
    "team": ChoiceQuestion("Which team?", frozendict(billing=None, shipping=None)),
    "urgency": ScoreQuestion("How urgent is this?", ("Low", "High")),
}
PHRASES = ["I want my money back.", "The box was damaged.", "Thanks!", "It is late and I am not sure what to do."]


def generate_tickets(ticket_count):
    rng = random.Random(0)
    return [" ".join(rng.choices(PHRASES, k=rng.randint(1, 4))) for _ in range(ticket_count)]


def get_numeric_values(reply):
    answers = reply.answers
    return [answers["q"].probability, answers["team"].probabilities["billing"], answers["urgency"].score]


def test_reply_has_version_usage_and_zero_cost(fast_model):
    [reply] = fast_model.answer([Request("I want my money back", REFUND_QUESTIONS)])

    assert (reply.model, reply.cost, reply.usage.input_tokens) == (fast_model.version(), 0.0, 17)


def test_answer_is_independent_of_batch(local_model):
    requests = [Request(text, MIXED_QUESTIONS) for text in [*generate_tickets(3), "Wo bleibt mein Paket?"]]

    for request, batched_reply in zip(requests, local_model.answer(requests), strict=True):
        [reply] = local_model.answer([request])
        assert get_numeric_values(batched_reply) == pytest.approx(get_numeric_values(reply), abs=0.005)
        assert batched_reply.usage == reply.usage


def test_request_without_questions_has_empty_reply(fast_model):
    [reply] = fast_model.answer([Request("Hello.", {})])

    assert (reply.model, dict(reply.answers), reply.usage.input_tokens) == (fast_model.version(), {}, 0)


def test_model_is_thread_safe(fast_model):
    requests = [Request(text, REFUND_QUESTIONS) for text in generate_tickets(8)]

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda request: fast_model.answer([request]), requests))

    assert replies == [fast_model.answer([request]) for request in requests]


def test_cancellation_affects_only_its_request(fast_model):
    cancellation = CancellationToken()
    cancellation.cancel()

    error, reply = fast_model.answer(
        [Request("Hello.", MIXED_QUESTIONS, cancellation), Request("Hello.", MIXED_QUESTIONS)]
    )

    assert isinstance(error, ModelError)
    assert isinstance(reply, Reply)


def test_tokenizer_error_fails_only_its_request(fast_model):
    error, reply = fast_model.answer(
        [Request("Hello.", {"q": NoulQuestion("It is \ud800.")}), Request("Hello.", REFUND_QUESTIONS)]
    )

    assert isinstance(error, ModelError)
    assert isinstance(reply, Reply)


@pytest.mark.parametrize("state", ["", " \n", "\x00", "a \ud800 b", "🙂", frozendict(), (), (1, None), 7])
def test_degenerate_state_is_not_decided_yes(fast_model, state):
    [reply] = fast_model.answer([Request(state, MIXED_QUESTIONS)])

    assert reply.answers["q"].probability < 0.9


def test_version_depends_on_precision_and_is_preserved_by_pickle(fast_model):
    assert LocalModel("local-fast", precision="fp32", multilingual=False).version() != fast_model.version()
    assert pickle.loads(pickle.dumps(fast_model)).version() == fast_model.version()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_forked_child_matches_parent(fast_model, run_python):
    script = """
        import os, warnings
        from adjudge.core.questions import NoulQuestion
        from adjudge.models.local import LocalModel
        from adjudge.models.base import Request

        warnings.simplefilter("ignore", DeprecationWarning)
        model = LocalModel("local-fast", multilingual=False)
        requests = [Request("Refund me. " * count, {"q": NoulQuestion("It is spam.")}) for count in range(1, 5)]
        expected = model.answer(requests)
        if os.fork() == 0:
            os._exit(0 if model.answer(requests) == expected else 1)
        print(os.wait()[1])
    """

    assert run_python(script) == "0"


@pytest.mark.parametrize("should_close", [True, False], ids=["closed", "unreferenced"])
def test_weights_are_freed_without_garbage_collection(should_close):
    model = LocalModel("local-fast", multilingual=False)
    model.answer([Request("Hello.", MIXED_QUESTIONS)])
    runners = [
        weakref.ref(component._runner)
        for component in (model._model_pool.load_nli_model(SMALL_REPOSITORY), model.load_embedder())
    ]

    gc.disable()
    try:
        if should_close:
            model.close()
        else:
            del model
        assert [runner() for runner in runners] == [None, None]
    finally:
        gc.enable()


def test_loading_collects_unreachable_models():
    reference_cycle = [LocalModel("local-fast", multilingual=False)]
    reference_cycle[0].warm()
    reference_cycle.append(reference_cycle)
    # This collection promotes the cycle to the oldest generation, which is rarely collected.
    gc.collect()
    reference = weakref.ref(reference_cycle[0])
    del reference_cycle

    LocalModel("local-fast", multilingual=False).warm()

    assert reference() is None


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_closing_judge_reduces_resident_memory(local_model, run_python):
    local_model.download()
    script = """
        from pathlib import Path
        from adjudge import Judge

        def count_resident_pages():
            return int(Path("/proc/self/statm").read_text().split()[1])

        with Judge("local") as judge:
            judge.given("Please refund me.").when("The customer asks for a refund.").run()
            loaded_page_count = count_resident_pages()
        print(count_resident_pages() / loaded_page_count)
    """

    assert float(run_python(script)) < 0.5
