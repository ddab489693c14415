import sqlite3
import stat
import sys
from contextlib import closing

import pytest

from adjudge import Decided, Judge, ModelError, StorageError, SystemOne, Uncertain, choose_from
from adjudge.storage.files import prepare_state_path
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer
from tests.rules.sample_rules import count_input_tokens, create_scripted_judge, create_texts, is_stuck, team, urgency


@pytest.fixture
def cache_path(tmp_path):
    return tmp_path / "state" / "cache.db"


@pytest.fixture(params=["memory", "disk"])
def cache(request, cache_path):
    return True if request.param == "memory" else cache_path


def judge_text_with_cache(cache_path, text="text"):
    """Judge `text` with a new judge, and return the number of requests that it sent."""
    judge, model = create_scripted_judge(cache=cache_path)
    with judge:
        judge.given(text).when(is_stuck).run()
    return len(model.requests)


def execute_sql(cache_path, statement):
    with closing(sqlite3.connect(cache_path)) as connection, connection:
        connection.execute(statement)


def test_cache_hit_has_same_answers_and_zero_cost(cache):
    judge, model = create_scripted_judge(cache=cache)
    expression = judge.given("text").ask(stuck=is_stuck, team=team, urgency=urgency)

    miss_result, hit_result = expression.run(), expression.run()

    assert dict(miss_result) == dict(hit_result)
    assert len(model.requests) == 1
    (request,) = hit_result.evidence.requests
    assert (request.cached, request.usage.input_tokens, hit_result.evidence.cost) == (True, 0, 0)
    assert request.saved_tokens == count_input_tokens(miss_result.evidence) > 0


def test_policy_name_and_extra_rule_reuse_answers(cache):
    judge, model = create_scripted_judge(cache=cache)
    subject = judge.given("text")

    subject.when(is_stuck).run()
    assert subject.when(is_stuck.named("renamed")).with_policy(yes_above=0.99).run() == Uncertain()
    subject.ask(stuck=is_stuck, team=team).run()

    assert [list(request.questions) for request in model.requests] == [["stuck"], ["team"]]


def test_criteria_and_option_order_change_key(cache):
    judge, model = create_scripted_judge({"Which?": "a"}, cache=cache)
    choices = [choose_from(list(options), by="Which?") for options in ("ab", "ba")]

    for rule in [is_stuck, is_stuck.including("x"), is_stuck.excluding("x"), *choices]:
        judge.given("text").ask(it=rule).run()

    assert len(model.requests) == 5


@pytest.mark.parametrize("script_value", [ModelError("It timed out."), 1.5])
def test_errors_are_not_cached(cache, script_value):
    judge, model = create_scripted_judge({"stuck": script_value}, cache=cache)
    expression = judge.given("text").when(is_stuck)
    with pytest.raises(ModelError):
        expression.run()

    model.script["stuck"] = 0

    assert expression.run() == Decided(False)


def test_memory_cache_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr("adjudge.storage.cache.MAX_MEMORY_STATES", 2)
    judge, model = create_scripted_judge(cache=True)

    for text in "abacab":
        judge.given(text).when(is_stuck).run()

    assert [request.state for request in model.requests] == list("abcb")


def test_disk_cache_deduplicates_beyond_recent_states(cache_path, monkeypatch):
    monkeypatch.setattr("adjudge.runtime.dispatch.MAX_RECENT_STATES", 10)
    judge, model = create_scripted_judge(cache=cache_path)

    judge.each(create_texts(600) * 2).where(is_stuck).run()

    assert len(model.requests) == 600


def test_answer_is_stored_before_return(cache_path):
    judge, _ = create_scripted_judge(cache=cache_path)

    with judge.each(create_texts(3)).where(is_stuck).stream() as stream:
        assert judge_text_with_cache(cache_path, next(stream).item) == 0


def test_other_model_version_is_cache_miss(cache_path):
    for name, probability in [("v1", 1), ("v2", 0)]:
        with Judge(ScriptedModel({"stuck": probability}, name=name), cache=cache_path) as judge:
            assert judge.given("text").when(is_stuck).run() == Decided(bool(probability))


def judge_texts_on_server(server, cache_path, name="jev-latest"):
    """Return the number of requests that a new judge sends, and the model versions in its evidence."""
    initial_request_count = len(server.requests)
    with Judge(SystemOne(server.url, name), cache=cache_path) as judge:
        evidence = judge.each(create_texts(12)).where(is_stuck).run().evidence
    return len(server.requests) - initial_request_count, {request.model for request in evidence.requests}


def test_alias_needs_one_probe_request(cache_path):
    with FakeServer(version="jev-1.13.0") as server, FakeServer(version="jev-1.13.0") as other_server:
        assert judge_texts_on_server(server, cache_path) == (12, {"jev-1.13.0"})
        assert judge_texts_on_server(server, cache_path) == (1, {"jev-1.13.0"})
        assert judge_texts_on_server(server, cache_path, "jev-1.13.0") == (0, {"jev-1.13.0"})
        assert judge_texts_on_server(other_server, cache_path) == (12, {"jev-1.13.0"})
        server.version = "jev-1.14.0"
        assert judge_texts_on_server(server, cache_path) == (12, {"jev-1.14.0"})


def test_alias_version_expires_after_ttl(cache, monkeypatch):
    with FakeServer({"stuck": 1}) as server, Judge(SystemOne(server.url), cache=cache) as judge:
        expression = judge.given("text").when(is_stuck)
        assert [expression.run() for _ in range(3)] == [Decided(True)] * 3
        assert len(server.requests) == 1

        server.version, server.answers = "jev-2.0.0", {"stuck": 0}
        monkeypatch.setattr("adjudge.runtime.dispatch.VERSION_TTL_SECONDS", 0)
        assert expression.run() == Decided(False)


def set_newer_version(cache_path):
    judge_text_with_cache(cache_path)
    execute_sql(cache_path, "PRAGMA user_version = 3")


def corrupt_entry(cache_path):
    judge_text_with_cache(cache_path)
    execute_sql(cache_path, "UPDATE answers SET answer = '{'")


def truncate_file(cache_path):
    judge_text_with_cache(cache_path)
    cache_path.write_bytes(cache_path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (set_newer_version, "version 3.*Upgrade"),
        (corrupt_entry, "corrupt"),
        (truncate_file, "corrupt"),
        (lambda cache_path: execute_sql(cache_path, "CREATE TABLE customers (name)"), "database of another type"),
        (lambda cache_path: cache_path.write_text("id,body\n1,Help\n" * 50), "not a database"),
    ],
)
def test_invalid_cache_file_stops_run_unmodified(cache_path, corrupt_file, message):
    cache_path.parent.mkdir()
    corrupt_file(cache_path)
    content = cache_path.read_bytes()
    judge, model = create_scripted_judge(cache=cache_path)

    with judge, pytest.raises(StorageError, match=message) as exc_info:
        judge.each(["text"]).where(is_stuck).run()

    assert str(cache_path) in str(exc_info.value)
    assert (model.requests, cache_path.read_bytes()) == ([], content)


def test_write_failure_stops_requests(cache_path):
    judge_text_with_cache(cache_path)
    execute_sql(
        cache_path, "CREATE TRIGGER fail_insert BEFORE INSERT ON answers BEGIN SELECT RAISE(FAIL, 'disk is full'); END"
    )
    judge, model = create_scripted_judge(cache=cache_path)

    with judge, pytest.raises(StorageError, match="disk is full"):
        judge.each(create_texts(1000)).where(is_stuck).run()

    assert len(model.requests) <= model.batch_size


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_state_directory_is_private_and_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache_path = prepare_state_path("cache.db")

    judge_text_with_cache(cache_path, "My card is 4242.")

    assert [stat.S_IMODE(entry.stat().st_mode) for entry in (cache_path.parent, cache_path)] == [0o700, 0o600]
    assert (cache_path.parent / ".gitignore").read_text() == "*\n"
    assert b"My card" not in cache_path.read_bytes()
