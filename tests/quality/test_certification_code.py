"""A certificate is bound to the code of `seen_as` and of predicates, and to the constants that it reads."""

import linecache
import os
import runpy
import subprocess
import sys
from itertools import count
from pathlib import Path
from textwrap import dedent

import pandas as pd
import pytest
from ray import cloudpickle

from adjudge import Decided, Fixture, Judge, Policy, RuleError, means, predicate
from adjudge.cli import main
from adjudge.rules import code_fingerprints
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer

REFUND_RULE = means("It asks for a refund.").named("refund")
TICKET_ROWS = [{"body": f"{word} {index}", "subject": "hello"} for index in range(80) for word in ("refund", "help")]
REFUND_FIXTURES = [Fixture(row, row["body"].startswith("refund")) for row in TICKET_ROWS]

# Each source defines `seen_as`, and its behaviour depends on the one occurrence of "body".
PROJECTION_SOURCES = {
    "function": "def seen_as(row):\n    return row['body']",
    "lambda": "seen_as = lambda row: row['body']",
    "second lambda": "other, seen_as = lambda row: row['subject'], lambda row: row['body']",
    "global": "FIELD = 'body'\nseen_as = lambda row: row[FIELD]",
    "list": "FIELDS = ['body']\nseen_as = lambda row: ' '.join(row[name] for name in FIELDS)",
    "set": "FIELDS = {'body', 'a', 'b'}\nseen_as = lambda row: ''.join(row[name] for name in row if name in FIELDS)",
    "large dict": "NAMES = dict.fromkeys(range(99), 'body')\nseen_as = lambda row: row[NAMES[0]]",
    "closure": "def build_projection(name):\n    return lambda row: row[name]\nseen_as = build_projection('body')",
    "default": "def seen_as(row, name='body'):\n    return row[name]",
    "keyword default": "def seen_as(row, *, name='body'):\n    return row[name]",
    "partial": "from functools import partial\nseen_as = partial(lambda name, row: row[name], 'body')",
    "partial keyword": "import functools\nseen_as = functools.partial(lambda row, name: row[name], name='body')",
    "itemgetter": "from operator import itemgetter\nseen_as = itemgetter('body')",
    "methodcaller": "from operator import methodcaller\nseen_as = methodcaller('get', 'body')",
    "builtin method": "seen_as = '{body}'.format_map",
    "string template": "from string import Template\nseen_as = Template('$body').substitute",
    "pattern": "import re\nNAME = re.compile('body')\nseen_as = lambda row: row[next(filter(NAME.match, row))]",
    "helper": "def get_text(row):\n    return row['body']\nseen_as = lambda row: get_text(row)",
    "dispatch table": "GETTERS = {1: lambda row: row['body']}\nseen_as = lambda row: GETTERS[1](row)",
    "attrgetter": """
        from operator import attrgetter
        from types import SimpleNamespace
        get_text = attrgetter('body')
        seen_as = lambda row: get_text(SimpleNamespace(**row))
    """,
    "recursive helper": """
        def get_text(row, depth):
            return get_text(row, depth - 1) if depth else row['body']
        seen_as = lambda row: get_text(row, 2)
    """,
    "cached helper": """
        from functools import cache
        @cache
        def get_name():
            return 'body'
        seen_as = lambda row: row[get_name()]
    """,
    "decorated": """
        from functools import wraps
        def strip_result(function):
            return wraps(function)(lambda row: function(row).strip())
        @strip_result
        def seen_as(row):
            try:
                return row['body']
            except KeyError:
                return ''
    """,
    "callable object": """
        class Projection:
            def __init__(self, name):
                self.name, self.call_count = name, 0
            def __call__(self, row):
                self.call_count += 1
                return row[self.name]
        seen_as = Projection('body')
    """,
    "bound method": """
        class Base:
            @property
            def name(self):
                return 'body'
        class Projection(Base):
            def render(self, row):
                return row[self.name]
        seen_as = Projection().render
    """,
    "settings object": """
        import os
        from dataclasses import dataclass
        @dataclass(slots=True)
        class Settings:
            name: str
            process_id: int
        SETTINGS = Settings('body', os.getpid())
        def get_text(row, settings):
            return row[settings.name]
        seen_as = lambda row: get_text(row, SETTINGS)
    """,
    "enum": """
        from enum import Enum
        class Column(Enum):
            TEXT = 'body'
        seen_as = lambda row: row[Column.TEXT.value]
    """,
}

# Each value is the setup code that precedes `seen_as`, and a statement in its body. SEED differs between runs.
MUTABLE_STATE_CASES = {
    "global counter": ("calls = SEED", "global calls; calls += 1"),
    "list": ("calls = [SEED]", "calls.append(row)"),
    "dict": ("totals = {'calls': SEED}", "totals['calls'] += 1"),
    "branch not taken": ("errors = {'n': SEED}", "if not row: errors[len(row)] = 1"),
    "nested container": ("errors = {'rows': [SEED]}", "if not row: errors['rows'].append(row)"),
    "alias": ("calls = [SEED]\ndef record(log): log.append(1)", "record(calls)"),
    "iterator": ("import itertools\ncalls = itertools.count(SEED)", "next(calls)"),
    "lock": ("import threading\nlock = threading.Lock()", "with lock: pass"),
    "library client": ("import logging\nlog = logging.getLogger(str(SEED))", "log.debug('row')"),
    "user client": (
        "class Client:\n"
        "    def __init__(self): self.session_id, self.request_count = SEED, SEED\n"
        "    def send(self): self.request_count += 1\n"
        "client = Client()",
        "client.send()",
    ),
}


@pytest.fixture
def judge():
    with Judge(ScriptedModel({"refund": lambda text: 0.99 if "refund" in text else 0.01})) as judge:
        yield judge


@pytest.fixture
def load_projection(tmp_path):
    """Run a source from a new file, as a notebook cell, or with no retrievable source, and return `seen_as`."""
    file_numbers = count()

    def load_source(source, origin="file", **namespace):
        source, path = dedent(source), tmp_path / f"rules_{next(file_numbers)}.py"
        if origin == "file":
            path.write_text(source)
            return runpy.run_path(str(path), namespace)["seen_as"]
        if origin == "cell":
            linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)
        namespace["__name__"] = "__main__"
        exec(compile(source, str(path), "exec"), namespace)
        return namespace["seen_as"]

    return load_source


def certify_projection(judge, projection, rule=REFUND_RULE):
    return Policy.from_json(judge.certify(rule, REFUND_FIXTURES, seen_as=projection, max_error=0.05).policy.to_json())


def run_projection(judge, policy, projection, rule=REFUND_RULE):
    return judge.given(TICKET_ROWS[0]).seen_as(projection).when(rule).with_policy(policy).run()


@pytest.mark.parametrize("source", PROJECTION_SOURCES.values(), ids=PROJECTION_SOURCES)
def test_only_changed_code_is_rejected(judge, load_projection, source):
    policy = certify_projection(judge, load_projection(source))

    for origin in ("file", "cell", "exec"):
        moved_source = f"# A comment.\n\n{dedent(source)}"
        assert run_projection(judge, policy, load_projection(moved_source, origin)) == Decided(True)
        with pytest.raises(RuleError, match=r"`seen_as.*has changed"):
            run_projection(judge, policy, load_projection(source.replace("body", "subject"), origin))


def test_certificates_apply_in_another_process(judge, load_projection, tmp_path):
    projections = [
        load_projection(source, "cell") for name, source in PROJECTION_SOURCES.items() if name != "cached helper"
    ]
    jobs = [(certify_projection(judge, projection), projection) for projection in projections]
    (tmp_path / "jobs").write_bytes(cloudpickle.dumps((REFUND_RULE, TICKET_ROWS[0], jobs)))
    program = """
        import pathlib, pickle, adjudge
        rule, row, jobs = pickle.loads(pathlib.Path("jobs").read_bytes())
        for policy, projection in jobs:
            adjudge.given(row).seen_as(projection).when(rule).with_policy(policy).plan()
        print(len(jobs))
    """

    output = subprocess.check_output(
        [sys.executable, "-c", dedent(program)], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}
    )

    assert int(output) == len(jobs)


@pytest.mark.parametrize("origin", ["file", "exec"])
def test_formatting_and_docstrings_are_ignored(judge, load_projection, origin):
    original_source = "def seen_as(row):\n    name = 'body'; text = row[name]\n    return max(text, name)"
    reformatted_source = '''
        def seen_as(row: dict) -> str:
            """Return the text."""
            name = "body"  # The column.
            text = row[
                name
            ]
            return max(
                text,
                name,
            )
    '''
    policy = certify_projection(judge, load_projection(original_source, origin))

    assert run_projection(judge, policy, load_projection(reformatted_source, origin)) == Decided(True)


def test_renamed_parameter_is_ignored(judge):
    policy = certify_projection(judge, lambda row: row["body"])

    assert run_projection(judge, policy, lambda ticket: ticket["body"]) == Decided(True)


def test_certificate_ignores_bytecode_version(judge, load_projection, monkeypatch):
    policy = certify_projection(judge, load_projection(PROJECTION_SOURCES["helper"]))
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")

    assert run_projection(judge, policy, load_projection(PROJECTION_SOURCES["helper"])) == Decided(True)
    with pytest.raises(RuleError, match="has changed"):
        run_projection(judge, policy, load_projection(PROJECTION_SOURCES["helper"], "exec"))


def test_running_code_is_checked_instead_of_file(judge, load_projection):
    policy = certify_projection(judge, load_projection(PROJECTION_SOURCES["function"]))
    stale_projection = load_projection(PROJECTION_SOURCES["function"].replace("body", "subject"))
    Path(stale_projection.__code__.co_filename).write_text(PROJECTION_SOURCES["function"])

    with pytest.raises(RuleError, match="has changed"):
        run_projection(judge, policy, stale_projection)


@pytest.mark.parametrize(("setup", "statement"), MUTABLE_STATE_CASES.values(), ids=MUTABLE_STATE_CASES)
def test_mutable_state_is_ignored(judge, load_projection, setup, statement):
    source = f"{setup}\ndef seen_as(row):\n    {statement}\n    return row['body']"
    policy = certify_projection(judge, load_projection(source, SEED=1))
    projection = load_projection(source, SEED=1000)

    assert [run_projection(judge, policy, projection) for _ in range(2)] == [Decided(True)] * 2


@pytest.mark.parametrize("length", [1, 500])
def test_mutated_constant_is_rejected(judge, length):
    names = ["body"] * length
    projection = lambda row: row[names[0]]  # noqa: E731
    policy = certify_projection(judge, projection)
    assert run_projection(judge, policy, projection) == Decided(True)

    names[0] = "subject"

    with pytest.raises(RuleError, match="`seen_as > names`"):
        run_projection(judge, policy, projection)


@pytest.mark.parametrize(
    "source",
    [
        "import ticket_text\nseen_as = lambda row: ticket_text.get_text(row)",
        "def seen_as(row):\n    from ticket_text import get_text\n    return get_text(row)",
    ],
    ids=["module import", "local import"],
)
def test_helper_in_another_module_is_bound(judge, load_projection, tmp_path, monkeypatch, source):
    (tmp_path / "ticket_text.py").write_text("FIELD = 'body'\nget_text = lambda row: row[FIELD]")
    monkeypatch.syspath_prepend(tmp_path)
    projection = load_projection(source)
    policy = certify_projection(judge, projection)
    assert run_projection(judge, policy, projection) == Decided(True)

    sys.modules["ticket_text"].FIELD = "subject"

    with pytest.raises(RuleError, match="get_text > FIELD`"):
        run_projection(judge, policy, projection)
    del sys.modules["ticket_text"]


def test_changed_predicate_is_rejected(judge):
    def build_rule(min_length):
        return predicate(lambda row: len(row["body"]) > min_length) & REFUND_RULE

    projection = lambda row: row["body"]  # noqa: E731
    policy = certify_projection(judge, projection, build_rule(1))

    assert run_projection(judge, policy, projection, build_rule(1)) == Decided(True)
    with pytest.raises(RuleError, match="`predicate 1 > min_length`"):
        run_projection(judge, policy, projection, build_rule(2))


def test_adding_or_removing_seen_as_is_rejected(judge):
    text_fixtures = [Fixture(fixture.subject["body"], fixture.expected) for fixture in REFUND_FIXTURES]
    policy_without_projection = Policy.from_json(
        judge.certify(REFUND_RULE, text_fixtures, max_error=0.05).policy.to_json()
    )
    policy_with_projection = certify_projection(judge, lambda row: row["body"])

    with pytest.raises(RuleError, match="certified without seen_as"):
        run_projection(judge, policy_without_projection, lambda row: row["subject"])
    with pytest.raises(RuleError, match="certified with seen_as"):
        judge.given("refund").when(REFUND_RULE).with_policy(policy_with_projection).run()


def test_column_projection_is_not_user_code(judge):
    frame = pd.DataFrame([{**fixture.subject, "label": fixture.expected} for fixture in REFUND_FIXTURES])

    policy = judge.certify(REFUND_RULE, frame, columns="body", label="label", max_error=0.05).policy

    assert policy.certificates["refund"].code == {}
    assert judge.given("refund").when(REFUND_RULE).with_policy(policy).run() == Decided(True)


def test_edited_code_entry_is_rejected(judge):
    policy = certify_projection(judge, lambda row: row["body"])
    entry = policy.certificates["refund"].code["seen_as"]

    with pytest.raises(ValueError, match="was edited"):
        Policy.from_json(policy.to_json().replace(entry, code_fingerprints.MUTABLE_ENTRY))


def test_edited_rules_file_exits_2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame([{**fixture.subject, "label": fixture.expected} for fixture in REFUND_FIXTURES]).to_csv(
        "in.csv", index=False
    )
    source = f"rules = {{'refund': 'It asks for a refund.'}}\n{PROJECTION_SOURCES['helper']}"
    rules_path = Path("rules.py")

    with FakeServer(answers=lambda state, _: 0.99 if "refund" in state else 0.01) as server:
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "a-key-for-the-fake-server")
        arguments = "in.csv --rules rules.py --model typesafe/jev-latest"
        rules_path.write_text(source)
        assert main(f"certify {arguments} --label label --max-error 0.05 --out policy.json".split()) == 0
        rules_path.write_text(f"# A comment.\n{source}")
        assert main(f"run {arguments} --policy policy.json --out out.csv".split()) == 0
        assert main(["review", "out.csv", "--label", "refund=label"]) == 0
        replay_command = "grade --from-reviews --model typesafe/jev-latest --policy policy.json"
        assert main(replay_command.split()) == 0
        rules_path.write_text(source.replace("body", "subject"))
        assert main(f"run {arguments} --policy policy.json".split()) == 2

    assert "seen_as > get_text" in capsys.readouterr().err
