import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import adjudge
from adjudge import InputError, Judge, TemplateError
from adjudge.testing import ScriptedModel
from tests.templates.sample_rules import (
    DUPLICATE_TEMPLATE,
    Opaque,
    get_last_instructions,
    review_ticket,
    review_ticket_async,
)


def route_email(email: str) -> str:
    """kedi
    > if: <email> is an automatic reply
      = archive
    >> It is [cancels: bool] that <email> asks to end a contract.
    <email> is about [topic: Literal["billing", "delivery", "privacy"]].
    = `"retention" if cancels else topic`
    """
    raise AssertionError("The function body of route_email was executed.")


@pytest.mark.parametrize(
    ("claim_probability", "cancellation_probability", "expected_route", "request_count"),
    [(0.9, 0.9, "archive", 1), (0.1, 0.9, "retention", 2), (0.1, 0.1, "privacy", 2)],
)
def test_only_selected_branch_sends_requests(
    judge, model, claim_probability, cancellation_probability, expected_route, request_count
):
    model.script |= {"claim": claim_probability, "cancels": cancellation_probability, "topic": "privacy"}

    assert judge.query(route_email)("Hello") == expected_route
    assert len(model.requests) == request_count


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("[x] = a", None),
        ("= a\n`1 / 0`", "a"),
        ("= 12", "12"),
        ("= `[12]`", [12]),
        ("= ```\nn = 6\nreturn n * 2\n```", 12),
        ("[x: int] = `1`\n[x] = a\n= `x`", "a"),
        ("[x] = a\n> if: `True`:\n  [x] = b\n= <x>", "a"),
        ("[x] = a\n> if: `True`:\n  [x] := b\n= <x>", "b"),
        ("[x] = a\n> if: `True`:\n  [x] = b\n  [x] := c\n= <x>", "a"),
        ("> if: `False`:\n  = a\n> else:\n  > if: `True`:\n    = `None`\n= c", None),
        ("[n: int] = `1`\n`n += 1`\n= `n`", 2),
        ("[n] = `0`\n```\nfor n in range(3):\n    pass\n```\n= `n`", 2),
        ("[n] = `0`\n`(n := 5)`\n= `n`", 5),
        ("= `[ticket + c for c in 'ab']`", ["Ta", "Tb"]),
        ("```\nimport math\ndef get_area(r):\n    return math.pi * r\n```\n= `round(get_area(1))`", 3),
        ("```\norigin = 'prelude'\n```\n[origin] = binding\n= `origin`", "binding"),
        ("```\norigin = 'prelude'\n```\n= `origin`", "prelude"),
        ("```\nn = 0\ndef increment_n():\n    global n\n    n += 1\n```\n`increment_n()`\n= `n`", 1),
        (
            "```\ndef shadow_ticket():\n    ticket: int = 1\n    return ticket\n```\n= `shadow_ticket(), ticket`",
            (1, "T"),
        ),
        ("= `origin, len`", ("module", "module")),
    ],
)
def test_statement_order_and_name_resolution(define_query, template, expected):
    assert define_query(template, module_globals={"origin": "module", "len": "module"})("T") == expected


@pytest.mark.parametrize(
    "template",
    [
        "= <origin>",
        "```\nlocal_name = 1\n```\n= <local_name>",
        "[x] = a\n`local_name = 1`\n= `local_name`",
        "> if: `True`:\n  [x] = a\n= <x>",
        "[x] := a",
        ">> <origin> is [duplicate: bool].",
    ],
)
def test_name_out_of_scope_raises_name_error(define_query, template):
    with pytest.raises(NameError):
        define_query(template, module_globals={"origin": "module"})("T")


@pytest.mark.parametrize(
    "statement",
    [
        *("[n] := 2", "[n] := `True`", "[n] := `2.0`", "`n = '2'`", "`n /= 2`", "`(n := '2')`", "`import os as n`"),
        *("[n: str] = `2`", "[n: list[int]] = `[1, '2']`", "[n: Literal[1]] = `True`", "[n: Probability] = `1.5`"),
        *("[duplicate] := `1`", "`duplicate = 'yes'`"),
    ],
)
def test_mistyped_write_leaves_binding_unchanged(session, statement):
    session.execute(f"[n: int] = `1`\n{DUPLICATE_TEMPLATE}")

    with pytest.raises(TypeError, match="is declared as"):
        session.execute(statement)

    assert (session.value("n"), session.value("duplicate")) == (1, True)
    assert session.decision_info("duplicate").probability == 0.95


@pytest.mark.parametrize("expression", ["1", "ticket", "None", "UNCERTAIN"])
def test_python_test_requires_bool(define_query, expression):
    with pytest.raises(TypeError, match="True or False"):
        define_query(f"> if: `{expression}`:\n  = a")("T")


def test_claim_is_one_question(define_query, model):
    assert define_query("> if: <ticket> is odd. It is also long\n  = yes")("T") == "yes"
    assert get_last_instructions(model) == ["The ticket is odd. It is also long"]


def test_opaque_value_in_text_raises_input_error(define_query):
    with pytest.raises(InputError, match="Opaque"):
        define_query("= Dear <ticket>")(Opaque())


def test_unsupported_later_block_sends_no_request(define_query, model):
    with pytest.raises(TemplateError, match="does not support"):
        define_query(f"{DUPLICATE_TEMPLATE}\n> if: `duplicate`:\n  >> Summarise <ticket>: [summary]")("T")

    assert model.requests == []


def test_branch_guards_dynamic_type(define_query, model):
    query = define_query("> if: `len(ticket) > 0`:\n  >> <ticket> suits [team: Literal[tuple(ticket)]].\n  = <team>")

    assert query([]) is None
    assert query(["sales", "billing"]) == query(["billing", "legal"]) == "billing"
    assert list(model.requests[-1].questions["team"].criteria) == ["billing", "legal"]


def test_query_preserves_signature_and_defaults(judge):
    def echo_arguments(a: int, /, b: int = 2, *args: int, c: int = 3, **kwargs: int) -> tuple:
        """kedi
        = `a, b, args, c, kwargs`
        """

    query = judge.query(echo_arguments)

    assert (inspect.signature(query), query.__name__) == (inspect.signature(echo_arguments), "echo_arguments")
    assert query(1, d=4) == (1, 2, (), 3, {"d": 4})
    with pytest.raises(TypeError, match="'a'"):
        query()


def test_query_decorates_all_method_kinds(judge, model):
    class Helpdesk:
        name = "North"

        @judge.query
        def classify_ticket(self, ticket):
            """kedi
            >> <ticket> for <`self.name`> is a [duplicate: bool].
            = `self.name, duplicate`
            """

        @judge.query
        @classmethod
        async def get_name(cls):
            """kedi
            = `cls.name`
            """

        wrapped_staticmethod = judge.query(staticmethod(review_ticket))
        wrapped_function = staticmethod(judge.query(review_ticket))

    assert Helpdesk().classify_ticket("T") == ("North", True)
    assert asyncio.run(Helpdesk.get_name()) == "North"
    assert (Helpdesk().wrapped_staticmethod("T"), Helpdesk().wrapped_function("T")) == (True, True)


def test_async_query_does_not_block_loop(judge, model):
    release_event = threading.Event()
    model.script["duplicate"] = lambda _: release_event.wait(30)
    query = judge.query(review_ticket_async)

    async def main():
        asyncio.get_running_loop().call_soon(release_event.set)
        return await query("T")

    assert inspect.iscoroutinefunction(query)
    assert asyncio.run(main()) is True


def test_sync_query_runs_inside_loop(judge):
    async def main():
        return judge.query(review_ticket)("T")

    assert asyncio.run(main()) is True


def test_concurrent_calls_have_separate_bindings(define_query, model):
    model.script["duplicate"] = lambda state: state["ticket"] % 2 == 0
    query = define_query(
        f"{DUPLICATE_TEMPLATE}\n= `ticket, duplicate, decision_info('duplicate').matches_inputs(ticket=ticket)`"
    )

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(query, range(100))) == [(ticket, ticket % 2 == 0, True) for ticket in range(100)]


def test_query_uses_later_configuration():
    query, results = adjudge.query(review_ticket), []
    for probability in (0.9, 0.1):
        adjudge.configure(model=ScriptedModel({"duplicate": probability}))
        results.append(query("T"))

    assert results == [True, False]


def test_query_overrides_model_and_cache(judge, model):
    query_model = ScriptedModel({"duplicate": 0.1})
    query = judge.query(model=query_model, cache=True)(review_ticket)

    assert [query("T"), query("T")] == [False, False]
    assert (len(query_model.requests), model.requests) == (1, [])


@pytest.mark.parametrize(
    "options", [*({"threshold": value} for value in (-0.1, 1.1, float("nan"), "0.5", True)), {"adapter": "dspy"}]
)
def test_invalid_setting_raises_value_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Judge().query(**options)
