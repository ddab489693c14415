import inspect
import pickle

import pytest

import adjudge
from adjudge import Decided, InputError, Judge, ModelError, NoulAnswer, Policy, Reply, SystemOne, Uncertain
from adjudge.testing import ScriptedModel
from harness.fake_server import ScriptedResponse
from tests.rules.sample_rules import create_texts, is_stuck


class CustomModel:
    def __init__(self, answer):
        self.answer = answer


def test_object_with_answer_method_is_model():
    model = CustomModel(
        lambda requests: [Reply("v1", {"stuck": NoulAnswer(request.state.count("3"))}) for request in requests]
    )

    assert Judge(model).each(create_texts(5)).where(is_stuck).run().accepted == ["ticket 3"]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
        (lambda _: None, "raised TypeError"),
        (lambda _: [], "0 replies to 1 requests"),
        (lambda _: [0.95], "returned a float"),
        (lambda _: [Reply("v1", {"stuck": NoulAnswer(95)})], "not a number from 0 to 1"),
        (lambda _: [Reply("v1", {"stuck": NoulAnswer(1)}, cost="1")], "not a valid cost"),
    ],
)
def test_invalid_model_output_raises_model_error(answer, message):
    with pytest.raises(ModelError, match=message):
        Judge(CustomModel(answer)).given("text").when(is_stuck).run()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "jev-latest"}, "typesafe/<name>"),
        ({"model": "typesafe/"}, "no model"),
        ({"model": 3}, r"answer\(\)"),
        ({"concurrency": 0}, "concurrency"),
        ({"timeout": -1}, "timeout"),
        ({"cache": 1}, "cache="),
        ({"max_cost": -1}, "max_cost="),
        ({"max_cost": "5"}, "max_cost="),
    ],
)
def test_invalid_setting_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Judge(**options)


def test_default_model_is_local(monkeypatch):
    monkeypatch.setenv("TYPESAFE_API_KEY", "secret-key")
    assert repr(Judge()).startswith("<Judge local/")

    monkeypatch.setenv("ADJUDGE_MODEL", "typesafe/jev-latest")
    assert repr(Judge()) == "<Judge typesafe/jev-latest>"
    assert repr(Judge("local")).startswith("<Judge local/")


def test_configure_replaces_default_judge():
    model = ScriptedModel({"stuck": 0.8})

    adjudge.configure(model, policy=Policy.of(yes_above=0.7))
    assert adjudge.given("text").when(is_stuck).run() == Decided(True)
    assert adjudge.each(["text"]).where(is_stuck).run().accepted == ["text"]

    adjudge.configure(model)
    assert adjudge.given("text").when(is_stuck).run() == Uncertain()


@pytest.mark.parametrize("name", ["given", "each", "decide", "grade", "certify", "learn", "query"])
def test_module_function_matches_method_and_pickles(name):
    function, method = getattr(adjudge, name), getattr(Judge(ScriptedModel()), name)

    assert (inspect.signature(function), function.__doc__) == (inspect.signature(method), method.__doc__)
    assert pickle.loads(pickle.dumps(function)) is function


def test_timeout_applies_to_model_copy(server):
    model = SystemOne(server.url, timeout=600)
    server.enqueue_responses(ScriptedResponse(stall="body"))

    with Judge(model, timeout=0.2) as judge, pytest.raises(ModelError, match=r"0\.2"):
        judge.given("text").when(is_stuck).run()
    assert model.timeout == 600


def test_closed_judge_reopens_on_use(server, tmp_path):
    judge = Judge(SystemOne(server.url), cache=tmp_path / "cache.db")

    for text in ("first", "second"):
        with judge:
            judge.warm()
            assert judge.given(text).when(is_stuck).run() == Decided(True)
