import shutil
import subprocess
import sys

import pytest

from adjudge import Judge, SystemOne
from adjudge.models.local.artifacts import SMALL_REPOSITORY
from adjudge.testing import ScriptedModel

RULES = {"spam": "It is spam.", "rude": "It is rude."}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def cache_path(tmp_path):
    return tmp_path / "cache.db"


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_plan_counts_only_missing_answers(cache_path, is_on_disk):
    model = ScriptedModel(dict.fromkeys(RULES, 0.99))
    judge = Judge(model, cache=cache_path if is_on_disk else True)
    judge.given("a").ask(**RULES).run()
    judge.given("b").ask(spam=RULES["spam"]).run()
    query = judge.each(["a", "b", "c", "a"]).ask(**RULES)

    plan = query.plan()
    query.run()

    assert (plan.cached_count, plan.question_count, plan.request_count) == (3, 3, 2)
    assert "3 answers will be read from the cache" in plan.notes[-1]
    assert sorted(plan.requests, key=lambda request: request.state) == sorted(
        model.requests[2:], key=lambda request: request.state
    )
    assert (query.plan().estimated_tokens, query.plan().estimated_cost) == (0, 0)


def test_plan_writes_no_file(cache_path, tmp_path):
    def create_judge():
        return Judge(ScriptedModel({"spam": 0.99}), cache=cache_path)

    assert create_judge().given("a").ask(spam="It is spam.").plan().request_count == 1
    assert read_files(tmp_path) == {}
    with create_judge() as judge:
        judge.given("a").ask(spam="It is spam.").run()
    files = read_files(tmp_path)

    assert create_judge().given("a").ask(spam="It is spam.").plan().request_count == 0
    assert read_files(tmp_path) == files


def test_corrupt_cache_is_reported(cache_path):
    cache_path.write_text("not a database" * 100)

    plan = Judge(ScriptedModel(), cache=cache_path).given("a").ask(**RULES).plan()

    assert plan.request_count == 1
    assert "Cannot use the cache" in plan.notes[0]


def test_alias_plan_matches_run(server, cache_path):
    def create_query(name):
        return Judge(SystemOne(server.url, name), cache=cache_path).each(["a", "b", "c"]).ask(**RULES)

    version = create_query("jev-latest").run().evidence.requests[0].model
    plan = create_query("jev-latest").plan()
    assert len(server.requests) == 3
    create_query("jev-latest").run()

    assert (plan.request_count, plan.cached_count) == (len(server.requests) - 3, 4)
    assert f"still answers as {version}. With a new version, the run needs 3 requests" in " ".join(plan.notes)
    assert create_query(version).plan().request_count == 0
    assert create_query("jev-0.1").plan().request_count == 3
    assert create_query("other-latest").plan().request_count == 3


def test_single_call_reuses_recent_alias_version(server):
    expression = Judge(SystemOne(server.url, "jev-latest"), cache=True).given("a").ask(**RULES)
    expression.run()

    assert expression.plan().request_count == 0


def test_embedded_plan_loads_no_model(cache_path):
    with Judge("local-fast", cache=cache_path) as judge:
        judge.given("Hello.").ask(**RULES).run()
    script = f"""if True:
        import sys, adjudge
        for name in "local-fast", "local":
            print(adjudge.Judge(name, cache={str(cache_path)!r}).given("Hello.").ask(**{RULES}).plan().cached_count)
        print("onnxruntime" in sys.modules)
    """

    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert stdout.split() == ["2", "0", "False"]


def test_custom_source_is_not_installed_by_plan(cache_path, tmp_path, monkeypatch):
    from adjudge.models.local.artifacts import get_home_directory, install_embedder, install_nli_model

    source, embedder = install_nli_model(SMALL_REPOSITORY, "int8"), install_embedder()
    monkeypatch.setenv("ADJUDGE_HOME", str(tmp_path / "home"))
    shutil.copytree(embedder, get_home_directory() / "models" / embedder.name)

    def build_plan():
        return Judge(f"local/{source}", cache=cache_path).given("Hello.").ask(**RULES).plan()

    with Judge(f"local/{source}", cache=cache_path) as judge:
        judge.given("Hello.").ask(**RULES).run()
    assert build_plan().cached_count == 2
    shutil.rmtree(get_home_directory())

    assert (build_plan().cached_count, get_home_directory().exists()) == (0, False)
    assert "not installed" in build_plan().notes[0]
