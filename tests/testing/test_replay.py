"""The installed plugin, run in a separate pytest process against a loopback server."""

import json

import pytest

from harness.fake_server import FakeServer, create_error_response

pytest_plugins = ["pytester"]

API_KEY = "sk-never-to-be-recorded"

APP_SOURCE = '''
import os
import adjudge

judge = adjudge.Judge("typesafe/jev-latest", cache="cache.db")
judge.warm()
cascade = adjudge.Judge("typesafe/jev-latest", escalate_to=adjudge.SystemOne(os.environ["ESCALATION_URL"]))
adjudge.configure("typesafe/jev-latest")
import_time_judgment = judge.given("Imported.").when("It is spam.").run()

@adjudge.query
def is_spam(text: str) -> adjudge.Truth:
    """kedi
    >> It is [spam: Truth] that <text> is spam.
    = `spam`
    """
'''

APP_TEST_SOURCE = """
import asyncio
from concurrent.futures import ThreadPoolExecutor
import pytest
import adjudge, app

@pytest.fixture(scope="session")
def judgments():
    return app.judge.given({"b": "Café", "a": [1, None]}).ask(
        spam="It is spam.",
        team=adjudge.choose_from(["sales", "bugs"], by="Which team?"),
        urgency=adjudge.scale("How urgent?", ["Low.", "High."]),
    ).run()

def test_all_question_types(judgments):
    [request] = judgments.evidence.requests
    assert (judgments["spam"].value, judgments["team"].value, judgments["urgency"].value.level) == (True, "sales", 0)
    assert (request.provider, request.model) == ("typesafe", "jev-1.14.0")
    assert (request.usage.input_tokens, request.usage.output_tokens) == (301, 20)

def test_import_time_module_functions_and_templates():
    assert app.import_time_judgment.value is True
    assert len(adjudge.each(["One.", "Two."]).where("It is spam.").run().accepted) == 2
    assert app.is_spam("Three.") is True

def test_cascade():
    judgment = app.cascade.given("Four.").when("It is doubtful.").run()
    assert judgment.value is False
    assert [request.model for request in judgment.evidence.requests] == ["jev-1.14.0", "large-2"]

def test_threads_and_async():
    expressions = [app.judge.given(f"Row {index}.").when("It is spam.") for index in range(6)]
    async def await_first_expression():
        return await expressions[0]
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(lambda expression: expression.run().value, expressions[1:])) == [True] * 5
    assert asyncio.run(await_first_expression()).value is True
"""


@pytest.fixture
def server(monkeypatch):
    with FakeServer({"doubtful": 0.5}, key=API_KEY, input_tokens=301) as server:
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", API_KEY)
        yield server


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    return lambda *flags: pytester.runpytest_subprocess("-p", "adjudge", "--assert=plain", *flags)


@pytest.fixture
def recording_path(pytester):
    pytester.makeini("[pytest]\nadjudge_recording = answers.json")
    return pytester.path / "answers.json"


def build_recorded_answer(state, question, probability, answered_by="old-1", model="typesafe/jev-latest"):
    return {
        "model": model,
        "state": state,
        "question": {"type": "noul", "instructions": question},
        "answer": {"type": "noul", "probability": probability},
        "answered_by": answered_by,
    }


def serialize_recording(*recorded_answers):
    return json.dumps({"version": 1, "answers": recorded_answers})


def test_recording_replays_without_server_or_key(pytester, run_pytest, recording_path, server, monkeypatch):
    pytester.makepyfile(app=APP_SOURCE, test_app=APP_TEST_SOURCE)
    pytester.makeconftest("import app")
    with FakeServer({"doubtful": 0.01}, version="large-2") as escalation_server:
        monkeypatch.setenv("ESCALATION_URL", escalation_server.url)
        run_pytest("--adjudge-record").assert_outcomes(passed=4)
        content = recording_path.read_text(encoding="utf-8")
        recording_path.unlink()
        run_pytest("--adjudge-record", "-p", "xdist", "-n", "2").assert_outcomes(passed=4)
    request_count = len(server.requests)
    monkeypatch.delenv("TYPESAFE_API_KEY")

    run_pytest().assert_outcomes(passed=4)

    assert len(server.requests) == request_count
    assert recording_path.read_text(encoding="utf-8") == content
    assert len(json.loads(content)["answers"]) == 15
    assert '"Café"' in content
    assert list(pytester.path.glob("*answers*")) == [recording_path]
    assert [secret for secret in (API_KEY, "127.0.0.1", "http") if secret in content] == []


def test_unrecorded_question_fails_test_even_if_caught(pytester, run_pytest, recording_path, server):
    recording_path.write_text(serialize_recording(build_recorded_answer("Hello.", "It is spam.", 0.99)))
    pytester.makepyfile("""
        import pytest, adjudge

        def judge_text(state="Hello.", question="It is spam.", model="typesafe/jev-latest"):
            try:
                return adjudge.Judge(model).given(state).when(question).run()
            except adjudge.ModelError:
                return None

        def test_modified_question(): judge_text(question="It is junk.")
        def test_another_model(): judge_text(model="typesafe/jev-1.0.0")
        def test_another_state(): assert judge_text(state="Goodbye.")
        @pytest.mark.xfail
        def test_expected_to_fail(): assert judge_text(state="Later.")
        def test_recorded(): assert judge_text().value is True
    """)

    result = run_pytest()

    result.assert_outcomes(failed=4, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*_ test_modified_question _*",
            "Never recorded in *answers.json. To add it, run pytest --adjudge-record.",
            "  model:    typesafe/jev-latest",
            "  state:    Hello.",
            "  question: *It is junk.*",
        ],
        consecutive=True,
    )
    assert (result.ret, server.requests) == (1, [])


def test_unrecorded_question_in_xfail_test_sets_exit_code(pytester, run_pytest, recording_path, server):
    pytester.makepyfile("""
        import pytest, adjudge

        @pytest.mark.xfail
        def test_expected_to_fail():
            adjudge.Judge("typesafe/jev-latest").given("Hello.").when("It is spam.").run()
    """)

    assert run_pytest().ret == pytest.ExitCode.TESTS_FAILED


def test_recording_adds_only_new_successful_answers(pytester, run_pytest, recording_path, server):
    recording_path.write_text(serialize_recording(build_recorded_answer("Hello.", "It is spam.", 0.01)))
    server.responder = lambda request: create_error_response(422, "invalid") if request.state == "Refused." else None
    pytester.makepyfile("""
        import pytest, adjudge

        judge = adjudge.Judge("typesafe/jev-latest")

        def test_recorded_and_new_question():
            judgments = judge.given("Hello.").ask(old="It is spam.", new="It is kind.").run()
            assert (judgments["old"].value, judgments["new"].value) == (False, True)
            assert [request.model for request in judgments.evidence.requests] == ["old-1", "jev-1.14.0"]

        def test_rejected_request():
            with pytest.raises(adjudge.ModelError):
                judge.given("Refused.").when("It is spam.").run()

        def test_no_key(monkeypatch):
            monkeypatch.delenv("TYPESAFE_API_KEY")
            with pytest.raises(adjudge.ModelError):
                adjudge.Judge("typesafe/jev-latest").given("Other.").when("It is spam.").run()

        @pytest.mark.adjudge_live
        def test_live():
            assert judge.given("Hello.").when("It is spam.").run().value is True

        def test_replay_resumes():
            assert judge.given("Hello.").when("It is spam.").run().value is False
    """)

    result = run_pytest("--adjudge-record", "--strict-markers")

    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["*could not be recorded: *422*", "*could not be recorded: There is no API key*"])
    assert [list(request.questions) for request in server.requests] == [["new"], *[["It_is_spam"]] * 2]
    stored_answers = [
        (record["state"], record["answered_by"]) for record in json.loads(recording_path.read_text())["answers"]
    ]
    assert stored_answers == [("Hello.", "jev-1.14.0"), ("Hello.", "old-1")]


def test_replay_loads_no_model_and_skips_custom_models(pytester, run_pytest, recording_path):
    recording_path.write_text(
        serialize_recording(build_recorded_answer("Hello.", "It is spam.", 0.99, model="local/models/custom"))
    )
    pytester.makepyfile("""
        import pathlib, sys, adjudge
        from adjudge.testing import ScriptedModel

        def judge_text(model):
            with adjudge.Judge(model, cache=True) as judge:
                judge.warm()
                return judge.given("Hello.").when("It is spam.").run()

        def test_project_model_directory():
            assert judge_text(f"local/{pathlib.Path.cwd() / 'models/custom'}").evidence.requests[0].model == "old-1"
            assert not {"onnxruntime", "tokenizers", "huggingface_hub", "httpx2"} & set(sys.modules)

        def test_custom_models():
            class CustomModel:
                answer = ScriptedModel({"It is spam.": False}).answer
            assert judge_text(ScriptedModel({"It is spam.": True})).value is True
            assert judge_text(CustomModel()).value is False
    """)

    run_pytest().assert_outcomes(passed=2)


def test_duplicate_model_name_is_rejected(pytester, run_pytest, recording_path, server):
    recording_path.write_text(
        serialize_recording(build_recorded_answer("Hello.", "It is spam.", 0.99, model="systemone/jev-latest"))
    )
    pytester.makepyfile(f"""
        import pytest, adjudge

        @pytest.mark.parametrize("path", ["/one", "/two"])
        def test_server(path):
            adjudge.Judge(adjudge.SystemOne("{server.url}" + path)).given("Hello.").when("It is spam.").run()
    """)

    result = run_pytest()

    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["Two servers have the model name systemone/jev-latest*"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD\n" + serialize_recording(), "This is not adjudge recording"),
        ('{"version": 3, "answers": {}}', "format version 3*Upgrade adjudge"),
        (serialize_recording(build_recorded_answer("Hello.", "It is spam.", 1.5)), "probability is 1.5"),
    ],
    ids=["merge_conflict", "newer_version", "invalid_probability"],
)
def test_invalid_recording_is_rejected_unmodified(run_pytest, recording_path, text, cause):
    recording_path.write_text(text)

    result = run_pytest("--adjudge-record")

    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: Cannot use *answers.json: *{cause}*"])
    assert recording_path.read_text() == text


def test_plugin_imports_nothing_without_recording(pytester, run_pytest):
    pytester.makepyfile("""
        import sys

        def test_imported_modules():
            assert [name for name in sys.modules if name.endswith("adjudge")] == ["pytest_adjudge"]
    """)

    run_pytest().assert_outcomes(passed=1)
    run_pytest("--adjudge-record").stderr.fnmatch_lines(["ERROR: --adjudge-record needs a file*"])
