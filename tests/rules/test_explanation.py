import io

import pytest
from rich.console import Console

from adjudge import Decided, Judge, choose_from
from harness.fake_server import FakeServer
from tests.rules.sample_rules import (
    SCRIPT,
    Ticket,
    create_scripted_judge,
    is_open,
    is_stuck,
    needs_attention,
    team,
    urgency,
)

EXPECTED_TRACE = """\
needs_attention: uncertain                                   typesafe/jev-1.13.0
└─ all of
   ├─ any of                                 uncertain
   │  ├─ stuck                               uncertain   P(yes) 0.62, yes needs 0.90
   │  └─ The customer threatens to leave.    false       P(yes) 0.04
   ├─ is_open                                true        code
   └─ not This is spam.                      true        P(yes) 0.02
1 request, 312 input tokens, $0.000013"""


def test_trace_shows_every_node(monkeypatch):
    with FakeServer(SCRIPT | {"stuck": 0.62}, version="jev-1.13.0", input_tokens=312) as server:
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "test-key")
        with Judge("typesafe/jev-latest") as judge:
            expression = judge.given(Ticket("Help"))

            assert expression.when(needs_attention.named("needs_attention")).run().explain() == EXPECTED_TRACE
            assert expression.ask(needs_attention=needs_attention).run().explain() == EXPECTED_TRACE


def test_trace_marks_short_circuited_nodes():
    rule = is_stuck & is_open & (lambda _: True)

    lines = create_scripted_judge()[0].given(Ticket("hi", open=False)).ask(rule=rule).run().explain().splitlines()

    assert [" ".join(line.split()) for line in lines[2:]] == [
        "├─ stuck not asked",
        "├─ is_open false code",
        "└─ <lambda> not run code",
        "settled by code, no request",
    ]


@pytest.mark.parametrize(
    ("rule", "answer", "expected_text"),
    [
        (is_stuck, 0.8996, "P(yes) 0.8996, yes needs 0.90"),
        (is_stuck, 0.2, "P(yes) 0.20, no needs 0.10"),
        (team, {"BUGS": 0.6, "BILLING": 0.4}, "likeliest BUGS; confidence 0.40, needs 0.80"),
        (urgency, 2, "score 2.00, confidence 1.00"),
    ],
)
def test_trace_shows_value_and_unmet_threshold(rule, answer, expected_text):
    assert (
        expected_text
        in create_scripted_judge({rule.label: answer})[0].given("text").ask(rule=rule).run()["rule"].explain()
    )


def test_trace_escapes_markup_and_control_characters():
    sentence = "[red]<b>hot</b>\x1b[2J"
    judgment = create_scripted_judge({sentence: 1})[0].given("text").when(sentence).run()
    console = Console(file=io.StringIO(), width=200)

    console.print(judgment, judgment.explain())

    assert console.file.getvalue().count(r"[red]<b>hot</b>\x1b[2J") == 4
    assert "&lt;b&gt;hot" in judgment._repr_html_()
    assert "<b>" not in judgment._repr_html_()


def test_trace_quotes_option_named_uncertain():
    mood_rule = choose_from(["sure", "uncertain"], by="How does the writer sound?").named("mood")

    judgment = create_scripted_judge({"mood": "uncertain"})[0].given("text").choose(mood_rule).run()

    assert judgment == Decided("uncertain")
    assert judgment.explain().split()[:2] == ["mood:", '"uncertain"']
