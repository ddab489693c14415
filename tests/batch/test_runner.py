"""`decide` on pandas, Polars and PyArrow."""

import datetime as dt
import inspect
import json
import subprocess
import sys
from decimal import Decimal
from unittest.mock import Mock

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adjudge
from adjudge import (
    BudgetReached,
    InputError,
    Judge,
    Ledger,
    ModelError,
    ModelUnavailable,
    RuleError,
    SystemOne,
    choose_from,
    means,
    scale,
)
from adjudge.cli import main
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer

REFUND_RULES = {"refund": means("The customer asks for a refund.")}
PROBABILITY_BY_WORD = {"yes": 0.97, "no": 0.02}
FRAME_CONVERTERS = {"pandas": pa.Table.to_pandas, "polars": pl.from_arrow, "pyarrow": lambda table: table}


@pytest.fixture(params=FRAME_CONVERTERS)
def create_frame(request):
    return lambda **columns: FRAME_CONVERTERS[request.param](pa.table(columns))


@pytest.fixture
def model():
    return create_scripted_model()


@pytest.fixture
def judge(model):
    with Judge(model) as judge:
        yield judge


def create_scripted_model():
    def answer_refund(state):
        return ModelError("No answer.") if state == "fail" else PROBABILITY_BY_WORD.get(str(state).split()[0], 0.5)

    return ScriptedModel({"refund": answer_refund, "team": "billing", "urgency": 1})


def to_arrow(frame):
    return nw.from_native(frame).to_arrow()


def get_cells(frame, column):
    return to_arrow(frame)[column].to_pylist()


def get_states(model):
    return [request.state for request in model.requests]


def test_result_preserves_frame_type_and_distinguishes_statuses(judge, create_frame):
    frame = create_frame(id=[5, 4, 3, 2, 1], body=["yes", "no", "perhaps", None, "fail"])

    with pytest.warns(RuntimeWarning, match=r'1 of 5 rows have the status "failed". The first: No answer'):
        result = judge.decide(frame, REFUND_RULES, columns="body")

    assert type(result) is type(frame)
    assert get_cells(result, "id") == [5, 4, 3, 2, 1]
    assert get_cells(result, "refund") == [True, False, None, None, None]
    assert get_cells(result, "refund_status") == ["decided", "decided", "uncertain", "skipped", "failed"]
    assert get_cells(result, "refund_probability") == [0.97, 0.02, 0.5, None, None]
    assert [note is None for note in get_cells(result, "refund_note")] == [True, True, False, False, False]
    assert to_arrow(frame).column_names == ["id", "body"]


@pytest.mark.parametrize("bodies", [[], [None], ["yes"]], ids=["no rows", "all null", "one row"])
def test_output_columns_have_fixed_nullable_types(judge, create_frame, bodies):
    rules = REFUND_RULES | {"urgency": scale("How urgent?", ["Later.", "Now."])}

    result = judge.decide(create_frame(body=pa.array(bodies, pa.string())), rules)

    types = nw.from_native(result).schema
    assert (types["refund"], types["urgency"], types["urgency_score"]) == (nw.Boolean, nw.String, nw.Float64)
    assert (types["refund_note"], types["refund_probability"]) == (nw.String, nw.Float64)
    assert len(result) == len(bodies)


@st.composite
def draw_indexed_frame(draw):
    words = draw(st.lists(st.sampled_from(["yes", "no", "perhaps", None]), max_size=12))
    key_strategy = st.lists(st.integers(0, 3), min_size=len(words), max_size=len(words))
    index = draw(
        st.one_of(
            st.permutations(range(len(words))).map(pd.Index),
            key_strategy.map(pd.Index),
            key_strategy.map(lambda values: pd.Index([key or np.nan for key in values], name="refund")),
            key_strategy.map(lambda values: pd.to_datetime(values, unit="D")),
            key_strategy.map(pd.CategoricalIndex),
            st.tuples(key_strategy, key_strategy).map(pd.MultiIndex.from_arrays),
        )
    )
    name, other_name = draw(st.sampled_from([("body", "n"), (1, 0), (0.5, "n"), (dt.date(2026, 1, 1), 7)]))
    bodies = [word and f"{word} {index}" for index, word in enumerate(words)]
    return pd.DataFrame({other_name: range(len(words)), name: bodies}).set_axis(index), name, words


@settings(max_examples=60)
@given(draw_indexed_frame())
def test_any_index_preserves_row_alignment(case):
    frame, name, words = case
    original_frame = frame.copy()

    with Judge(create_scripted_model()) as judge:
        result = judge.decide(frame, REFUND_RULES, columns=name)

    assert result["refund"].tolist() == [{"yes": True, "no": False}.get(word, pd.NA) for word in words]
    pd.testing.assert_frame_equal(result.iloc[:, :2], original_frame, check_column_type=False)
    pd.testing.assert_frame_equal(frame, original_frame)


def test_long_sliced_frame_preserves_row_alignment(judge, create_frame):
    words = pa.chunked_array([["yes", "no", "no"] * 700] * 2)
    frame = nw.from_native(create_frame(body=words))[1:].to_native()

    assert get_cells(judge.decide(frame, REFUND_RULES), "refund") == [word == "yes" for word in words.to_pylist()[1:]]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "ns"), Decimal("NaN")], dtype=object),
        pd.Series([np.float32("nan"), "", " \n", [], {}, [pd.NA], {"a": pd.NaT}, np.array([np.nan])]),
        *(
            pd.Series([None], dtype=dtype)
            for dtype in ("string", "Int64", "boolean", "float", "category", "M8[ns]", "m8[ns]", "period[D]")
        ),
        pd.Series([None], dtype=pd.ArrowDtype(pa.list_(pa.string()))),
        pl.Series([None, float("nan")]),
        pl.Series([None]),
        pl.Series([{"a": None}, None]),
        pa.array([None, float("nan")]),
        pa.nulls(1),
        pa.array([None], pa.string()).dictionary_encode(),
    ],
    ids=lambda column: f"{type(column).__module__.split('.')[0]} {getattr(column, 'dtype', None) or column.type}",
)
def test_null_cell_is_skipped(judge, model, column):
    frame = pa.table({"body": column}) if isinstance(column, pa.Array) else column.to_frame("body")

    statuses = nw.from_native(judge.decide(frame, REFUND_RULES))["refund_status"].to_list()

    assert statuses == ["skipped"] * len(column)
    assert model.requests == []


def test_state_is_equal_across_libraries(judge, model, create_frame):
    columns = {
        "kind": pa.array(["bug"]).dictionary_encode(),
        "day": [dt.date(2026, 3, 1)],
        "timestamp": pa.array([dt.datetime(2026, 3, 1, 9, 30)], pa.timestamp("ns", "UTC")),
        "duration": [dt.timedelta(days=1)],
        "price": [Decimal("4.50")],
        "count": [2**60 + 1],
        "open": [True],
        "tags": [["a", "b"]],
        "order": [{"lines": [{"n": 1}], "date": dt.date(2026, 1, 2)}],
        "null": pa.nulls(1, pa.string()),
    }

    judge.decide(create_frame(**columns), REFUND_RULES, columns=list(columns))

    assert get_states(model) == [
        {
            "kind": "bug",
            "day": "2026-03-01",
            "timestamp": "2026-03-01T09:30:00+00:00",
            "duration": "1 day, 0:00:00",
            "price": "4.50",
            "count": str(2**60 + 1),
            "open": "true",
            "tags": ("a", "b"),
            "order": {"lines": ({"n": 1},), "date": "2026-01-02"},
            "null": "",
        }
    ]


def test_array_is_complete_and_opaque_cell_fails(judge, model):
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    frame = pd.DataFrame({"body": pd.Series([np.arange(2000), object(), b"raw", cyclic_list], dtype=object)})

    with pytest.warns(RuntimeWarning, match="3 of 4 rows"):
        notes = judge.decide(frame, REFUND_RULES)["refund_note"].tolist()

    assert get_states(model) == [tuple(range(2000))]
    assert all(word in note for word, note in zip(["seen_as", "bytes", "nested"], notes[1:], strict=True))


def test_predicate_receives_row_copy(judge, model):
    frame = pd.DataFrame({"body": ["yes 1", "yes 2"], "tags": [["open"], ["closed"]]})
    rules = {"refund": REFUND_RULES["refund"].named("refund") & (lambda row: row["tags"].pop() == "open")}

    assert judge.decide(frame, rules, columns="body")["refund"].tolist() == [True, False]
    assert get_states(model) == ["yes 1"]
    assert frame["tags"].tolist() == [["open"], ["closed"]]


def test_seen_as_error_fails_row_and_warns_at_caller(model, create_frame):
    adjudge.configure(model)

    with pytest.warns(RuntimeWarning, match="seen_as raised AttributeError") as caught_warnings:
        result = adjudge.decide(create_frame(body=["YES", None]), REFUND_RULES, seen_as=lambda row: row["body"].lower())

    assert get_cells(result, "refund_status") == ["decided", "failed"]
    assert caught_warnings[0].filename == __file__


def test_id_and_owner_are_recorded(model, create_frame, tmp_path):
    frame = create_frame(id=[7, None], user=["ann", "bo"], body=["yes", "no"])

    with Judge(model, ledger=tmp_path / "ledger.db") as judge:
        result = judge.decide(frame, REFUND_RULES, columns="body", id="id", owner="user")

    with Ledger(tmp_path / "ledger.db") as ledger:
        identities = {decision.decision_id: (decision.subject, decision.owner) for decision in ledger.log()}
    assert [identities[key] for key in get_cells(result, "refund_decision_id")] == [("7", "ann"), (None, "bo")]
    assert get_states(model) == ["yes", "no"]


def test_rows_without_owner_warn(model, create_frame, tmp_path):
    frame = create_frame(user=["ann", None, " ", None], body=["yes", "no", "yes", None])

    with (
        Judge(model, ledger=tmp_path / "ledger.db") as judge,
        pytest.warns(RuntimeWarning, match="2 of 4 rows have no owner in the column 'user'"),
    ):
        judge.decide(frame, REFUND_RULES, columns="body", owner="user")


def test_column_collision_requires_overwrite(judge, model, create_frame):
    frame = create_frame(refund=["old"], body=["yes"])

    with pytest.raises(InputError, match=r'already has a column "refund".*overwrite=True'):
        judge.decide(frame, REFUND_RULES, columns="body")
    assert model.requests == []
    result = judge.decide(frame, REFUND_RULES, columns="body", overwrite=True)

    assert to_arrow(result).column_names[:3] == ["refund", "body", "refund_status"]
    assert (get_cells(result, "refund"), get_cells(frame, "refund")) == ([True], ["old"])


@pytest.mark.parametrize(("progress", "should_show_bar"), [(True, True), (False, False), (None, False)])
def test_progress_bar_without_terminal_is_opt_in(judge, capsys, progress, should_show_bar):
    judge.decide(pl.DataFrame({"body": ["yes", "no"]}), REFUND_RULES, progress=progress)

    output = capsys.readouterr()
    assert ("0/2" in output.err, output.out) == (should_show_bar, "")


def test_budget_error_contains_partial_result(create_frame):
    with (
        FakeServer(latency_seconds=0.01) as server,
        Judge(SystemOne(server.url), max_cost=0.0002) as judge,
        pytest.raises(BudgetReached) as error_info,
    ):
        judge.decide(create_frame(body=[f"Ticket {index}" for index in range(700)]), REFUND_RULES)

    rows = to_arrow(error_info.value.result).to_pylist()
    assert len(rows) == 700
    assert {row["body"] for row in rows if row["refund"]} == {request.state for request in server.requests} != set()
    assert (rows[-1]["refund_status"], rows[-1]["refund_note"]) == ("failed", str(error_info.value))


def test_outcome_after_stop_preserves_row_index():
    model = ScriptedModel({"refund": lambda state: ModelUnavailable("Down.") if state == "b" else True})

    with pytest.raises(ModelUnavailable) as error_info:
        Judge(model).decide(pl.DataFrame({"body": ["a", "b", None, "a"]}), REFUND_RULES)

    assert error_info.value.result["refund_status"].to_list() == ["decided", "failed", "skipped", "decided"]


TWO_COLUMN_FRAME = pd.DataFrame({"subject": ["a"], "body": ["b"]})


@pytest.mark.parametrize(
    ("frame", "rules", "options", "error_type", "pattern"),
    [
        (TWO_COLUMN_FRAME, REFUND_RULES, {}, InputError, "several columns: subject, body"),
        (TWO_COLUMN_FRAME, REFUND_RULES, {"columns": "bodyy"}, InputError, "Did you mean columns= ?body"),
        (TWO_COLUMN_FRAME, REFUND_RULES, {"columns": "body", "id": "key"}, InputError, 'no column "key"'),
        (TWO_COLUMN_FRAME, REFUND_RULES, {"columns": "body", "seen_as": str}, InputError, "mutually exclusive"),
        (TWO_COLUMN_FRAME, REFUND_RULES, {"seen_as": "body"}, RuleError, "seen_as"),
        (
            TWO_COLUMN_FRAME,
            REFUND_RULES,
            {"columns": "body", "onwer": "subject"},
            TypeError,
            "unexpected keyword argument 'onwer'",
        ),
        (TWO_COLUMN_FRAME, REFUND_RULES, {"columns": "body", "workers": 2}, InputError, "for a Ray Dataset"),
        (TWO_COLUMN_FRAME, REFUND_RULES["refund"], {"columns": "body"}, RuleError, "by key"),
        (TWO_COLUMN_FRAME, {"a": "One.", "a_note": "Two."}, {"columns": "body"}, RuleError, "both add"),
        (TWO_COLUMN_FRAME["body"], REFUND_RULES, {}, InputError, "to_frame"),
        (pl.LazyFrame({"body": ["a"]}), REFUND_RULES, {}, InputError, "Collect a lazy frame"),
        (TWO_COLUMN_FRAME.set_axis(["a", "a"], axis=1), REFUND_RULES, {}, InputError, "same name"),
        (TWO_COLUMN_FRAME.set_axis([1, "1"], axis=1), REFUND_RULES, {}, InputError, "same name"),
        (pa.table([["a"], ["b"]], ["a", "a"]), REFUND_RULES, {}, InputError, "same name"),
        (pd.concat({"refund": TWO_COLUMN_FRAME}, axis=1), REFUND_RULES, {"seen_as": str}, InputError, "several levels"),
    ],
)
def test_invalid_argument_sends_no_request(judge, model, frame, rules, options, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        judge.decide(frame, rules, **options)

    assert model.requests == []


def test_embedded_model_matches_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")
    monkeypatch.chdir(tmp_path)
    bodies = ["Please refund my order.", "The app crashes, and I need it today.", None]
    table = pa.table({"total": [49, 12, None], "body": bodies}).cast(pa.schema({"total": "str", "body": "str"}))
    pq.write_table(table, "in.parquet")
    (tmp_path / "rules.toml").write_text(
        '[refund]\nwhen = "The customer asks for a refund."\n'
        '[team]\nchoose = "Which team?"\noptions = ["billing", "bugs"]\n'
        '[urgency]\nmeasure = "How urgent?"\nlevels = ["It can wait.", "It is needed today."]\n'
    )
    rules = REFUND_RULES | {
        "team": choose_from(["billing", "bugs"], by="Which team?"),
        "urgency": scale("How urgent?", ["It can wait.", "It is needed today."]),
    }
    command = "run in.parquet --rules rules.toml --column body --column total --out out.jsonl"

    def drop_id_columns(rows):
        return [[(name, cell) for name, cell in row.items() if not name.endswith("_id")] for row in rows]

    assert main(command.split()) == 0
    judge = adjudge.configure()
    expected = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for convert_table in FRAME_CONVERTERS.values():
        rows = to_arrow(adjudge.decide(convert_table(table), rules, columns=["body", "total"])).to_pylist()
        assert (list(rows[0]), drop_id_columns(rows)) == (list(expected[0]), drop_id_columns(expected))
    judge.close()
    assert expected[0]["refund"] is True


def test_polars_frame_imports_neither_ray_nor_pandas():
    script = (
        "import sys, polars, adjudge, adjudge.testing\n"
        "judge = adjudge.Judge(adjudge.testing.ScriptedModel({'a': True}))\n"
        "assert judge.decide(polars.DataFrame({'body': ['x']}), {'a': 'A.'})['a'][0]\n"
        "assert not {'ray', 'pandas'} & sys.modules.keys()"
    )

    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_notebook_html_is_escaped():
    markup = "<img src=x onerror=alert(1)>"
    judge, rule = Judge(ScriptedModel({markup: 0.02})), means(markup)
    results = [
        judge.given(markup).when(rule).run(),
        judge.given(markup).ask(a=rule).run(),
        judge.grade(rule, [adjudge.Fixture(markup, True, markup)]),
    ]

    for page in (result._repr_html_() for result in results):
        assert "&lt;img src=x" in page
        assert "<img" not in page


@pytest.mark.parametrize("name", ["decide", "grade", "certify", "learn"])
def test_module_function_forwards_every_argument(monkeypatch, name):
    parameters = inspect.signature(getattr(adjudge, name)).parameters
    keywords = {key: object() for key, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
    method_signature, default_judge = inspect.signature(getattr(Judge(ScriptedModel()), name)), Mock()
    monkeypatch.setattr("adjudge.judge._default_judge", default_judge)

    getattr(adjudge, name)("first", "second", **keywords)

    call = getattr(default_judge, name).call_args
    arguments = method_signature.bind(*call.args, **call.kwargs).arguments
    assert list(arguments.values()) == ["first", "second", *keywords.values()]
    assert [(key, parameter.default) for key, parameter in method_signature.parameters.items()] == [
        (key, parameter.default) for key, parameter in parameters.items()
    ]
