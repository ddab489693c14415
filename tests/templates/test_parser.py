import random
import traceback

import pytest

from adjudge import TemplateError
from adjudge.templates.parser import parse_template
from adjudge.templates.syntax import Program, split_fragment
from tests.templates.sample_rules import (
    DUPLICATE_TEMPLATE,
    TAGS_TEMPLATE,
    TWO_OUTPUT_TEMPLATE,
    URGENCY_TEMPLATE,
    get_last_instructions,
)

MAX_SOURCE_BYTES = 256 * 1024

# Each case is a template, the line and column of its error, and a substring of the message.
SYNTAX_ERROR_CASES = [
    (">> <ticket> is << odd", 1, 16, "`<<` is not supported"),
    ("[x] << Describe <ticket>", 1, 5, "`<<` is not supported"),
    ("@summarise(text):", 1, 1, "Procedures are not supported"),
    (">> <shorten(ticket)> is [x: bool].", 1, 4, "Calls in angle brackets"),
    (">> <ticket.body> is [x: bool].", 1, 4, "must contain an identifier"),
    ("~Person(name)", 1, 1, "`~` types"),
    ("###\nwords\n###", 1, 1, "`###` comments"),
    ("[x] = a ### b", 1, 9, "`###` comments"),
    ("> if: `True`:\n  = a\n> elif: `False`:\n  = b", 3, 1, "`elif` is not supported"),
    ("> loop [x]: `[1]`:\n  = a", 1, 1, "Loops are not supported"),
    ("> model: other", 1, 1, "only directives"),
    ("> import: other", 1, 1, "only directives"),
    ("> show: <ticket>", 1, 1, "only directives"),
    ("= one \\\ntwo", 1, 7, "cannot end with a backslash"),
    ("= one \\q", 1, 7, "Unknown escape"),
    ("= one <ticket", 1, 7, "Unclosed <"),
    ("= one `ticket", 1, 7, "Unclosed backtick"),
    ("= one ] two", 1, 7, "Unmatched ]"),
    (">> <ticket> is [x: bool", 1, 16, "Expected [name] or [name: type]"),
    ('>> <ticket> is [x: Literal["a]]', 1, 16, "Expected [name] or [name: type]"),
    ("[x: " + "list[" * 70 + "int" + "]" * 71 + " = a", 1, 1, "64 levels"),
    ("[a] = b\n```\nx = 1", 2, 1, "Unclosed code fence"),
    ("```python\nx = 1\n```", 1, 1, "no language label"),
    ("```\nx = 1\ny = = 2\n```", 3, 1, "Invalid Python"),
    ("```\nx = 1\nreturn x\n```", 3, 1, "'return' outside a value"),
    ("= `1 +`", 1, 4, "Invalid Python"),
    (">> <ticket> is odd.", 1, 1, "no output"),
    (">> <ticket> is [x: bool].\n  It is [x: bool].", 2, 9, '"x" twice'),
    (">> The sky is [blue: bool].", 1, 1, "no input to judge"),
    ("> if: the sky is blue\n  = a", 1, 1, "no input to judge"),
    ("> if: <ticket> is [x: bool]\n  = a", 1, 19, "cannot declare an output"),
    ("> if: `ticket` is odd\n  = a", 1, 7, "bare backticks"),
    ("> if: `ticket == 1`\n  = a", 1, 7, "end the line with a colon"),
    ("> if: <ticket> is odd:\n  = a", 1, 1, "trailing colon marks a Python test"),
    ("> if: `True`:\n= a", 1, 1, "no body"),
    ("> else:\n  = a", 1, 1, "no `> if:`"),
    ("> if: `False`:\n  = a\n> else:\n    = b << c", 4, 9, "`<<` is not supported"),
    ("[a] = b\n  [c] = d", 2, 3, "Unexpected indentation"),
    (f"{DUPLICATE_TEMPLATE}\n\nThe writer is [angry: bool].", 3, 1, "outside any block"),
    ("[x: int] := `1`", 1, 1, "does not accept a type"),
    ("[x] = a [y]", 1, 9, "only in a >> block"),
    ("[x] =", 1, 1, "Expected a value"),
]


@pytest.mark.parametrize(("template", "line", "column", "message"), SYNTAX_ERROR_CASES)
def test_malformed_query_reports_location(define_query, query_file, template, line, column, message):
    with pytest.raises(TemplateError) as exc_info:
        define_query(template)

    error = exc_info.value
    assert (error.path, error.line, error.column) == (str(query_file), line + 3, column + 4)
    assert str(error).startswith(f"{query_file}:{line + 3}:{column + 4}: ")
    assert message in str(error)


@pytest.mark.parametrize(
    ("invalid_line", "column"), [("[x] = a << b", 9), (">> The sky is [blue: bool].", 1), ("= a", 1)]
)
def test_malformed_fragment_runs_no_statement(session, invalid_line, column):
    with pytest.raises(TemplateError) as exc_info:
        session.execute(f"[ticket] = changed\n{invalid_line}")

    assert (exc_info.value.path, exc_info.value.line, exc_info.value.column) == ("<interactive:1>", 2, column)
    assert session.value("ticket") == "Charged twice."


@pytest.mark.parametrize("docstring", [None, "Reviews a ticket.", "kedi = a"])
def test_docstring_requires_kedi_header(judge, docstring):
    def review_ticket(ticket): ...

    review_ticket.__doc__ = docstring
    with pytest.raises(TemplateError, match='must be "kedi"') as exc_info:
        judge.query(review_ticket)

    assert (exc_info.value.path, exc_info.value.line) == (__file__, review_ticket.__code__.co_firstlineno)


@pytest.mark.parametrize(
    ("preceding_text", "line"), [("[a] = one\\n    [b] = two", 5), ("[a] = one \\\ntwo", 6), ("[a] = one\\\\n", 5)]
)
def test_docstring_escapes_preserve_locations(define_query, preceding_text, line):
    with pytest.raises(TemplateError) as exc_info:
        define_query(f"{preceding_text}\n= a << b\n= c", prefix="")

    assert (exc_info.value.line, exc_info.value.column) == (line, 9)


def test_traceback_points_to_source_file(define_query, query_file):
    with pytest.raises(ZeroDivisionError) as exc_info:
        define_query("[a] = b\n```\nx = 0\n1 / x\n```")("text")

    frame = traceback.extract_tb(exc_info.tb)[-1]
    assert (frame.filename, frame.lineno) == (str(query_file), 7)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"\<\>\[\]\=\@\,\#\~\(\)\`\\", "<>[]=@,#~()`\\"),
        (r"\sa\tb\nc\s", " a\tb\nc "),
        ("   spaced out   # a comment", "spaced out"),
        ("<ticket>, <`1 + 1`> and `'#' * 3`", "T, 2 and ###"),
        ("<`1 + 1`>", "2"),
        ("a = b > c", "a = b > c"),
    ],
)
def test_text_is_stripped_unescaped_and_substituted(define_query, source, expected):
    assert define_query(f"= {source}")("T") == expected


@pytest.mark.parametrize("source", ['Literal["a#]", "b"]', '`Literal["a#]", "b"]`', 'Literal[`"a#]"`, "b"]'])
def test_type_accepts_backticks_and_delimiters(define_query, model, source):
    model.script["x"] = "a#]"

    assert define_query(f">> <ticket> is [x: {source}].  # comment\n= `x`")("text") == "a#]"


def test_crlf_tabs_and_comments_are_ignored(session, model):
    session.execute(
        f"\ufeff> if: `True`:  # comment\r\n\t{DUPLICATE_TEMPLATE}\r\n\t# comment\r\n\tThe writer is [angry: bool].\r\n"
    )

    assert get_last_instructions(model) == ["The ticket describes a duplicate charge.", "The writer is angry."]


def test_template_is_parsed_once(define_query, monkeypatch):
    query = define_query(f"{DUPLICATE_TEMPLATE}\n= `duplicate`")
    monkeypatch.delattr("adjudge.templates.parser.parse_line")

    assert [query("one"), query("two")] == [True, True]


@pytest.mark.parametrize("character", ["a", "é"])
def test_size_limit_counts_bytes(session, character):
    text = character * ((MAX_SOURCE_BYTES - 6) // len(character.encode()))
    session.execute(f"[x] = {text}")

    assert session.value("x") == text
    with pytest.raises(TemplateError, match="256 KB"):
        session.execute(f"[x] = {text}a")


@pytest.mark.timeout(120)
@pytest.mark.parametrize("padding", ["a", " ", "a ", ", ", ": ", "it ", "-"])
def test_long_sentence_compiles_without_backtracking(session, model, padding):
    """A regular expression with quadratic backtracking would take hours on this input."""
    session.execute(f">> {padding * ((MAX_SOURCE_BYTES - 50) // len(padding))} <ticket> is [duplicate: bool].")

    assert get_last_instructions(model)[0].endswith("ticket is duplicate.")


@pytest.mark.timeout(120)
def test_repeated_reference_is_serialized_once(session, model):
    session.bind(ticket=["word"] * 50_000)
    session.execute(f">> {'<ticket>' * 5000} is [duplicate: bool].")

    assert list(model.requests[0].state) == ["ticket"]


FUZZ_TOKENS = [
    *(">>", "> if:", "> else:", "=", ":=", ":", "[", "]", "<", ">", "`", "```", "\\", "#", "@", "~", '"', "'"),
    *("\n", "\n  ", "\n\n", "\r", "\t", " ", "\0", "\ud800", "\u2028", "é", "²", "(", ")", "?", "."),
    *("x", "<x>", "[x]", "[x: bool]", "`x`", "return", "yield", "await x", "lambda", "global x", "import *"),
]
FUZZ_SEED_SOURCES = [
    f"```\nimport math\ndef f(x):\n    return x\n```\n{TWO_OUTPUT_TEMPLATE}\n= `f(angry)`",
    f"> if: <ticket> is odd\n  {TAGS_TEMPLATE}\n> else:\n  [n: int] = ```\n  return 1\n  ```\n  [n] := `2`\n= <n>",
    f"{URGENCY_TEMPLATE}\n> if: `urgency > 1`:\n  `x = (y := 1)`\n= a\\n <`x`> # comment",
]


def generate_mutated_source(rng):
    source = rng.choice(FUZZ_SEED_SOURCES)
    for _ in range(rng.randint(1, 4)):
        start_index = rng.randrange(len(source) + 1)
        source = (
            source[:start_index] + rng.choice(["", *FUZZ_TOKENS]) + source[start_index + rng.choice([0, 0, 1, 5]) :]
        )
    return source


def get_parse_result_type(source):
    try:
        return type(parse_template(split_fragment(source, "source")))
    except TemplateError as error:
        location_checks = error.path, error.line >= 1, error.column >= 1
    assert location_checks == ("source", True, True)
    return TemplateError


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "generate_source", [generate_mutated_source, lambda rng: "".join(rng.choices(FUZZ_TOKENS, k=rng.randint(0, 8)))]
)
def test_random_source_parses_or_raises_template_error(generate_source):
    rng = random.Random(3)

    assert {get_parse_result_type(generate_source(rng)) for _ in range(1500)} == {Program, TemplateError}
