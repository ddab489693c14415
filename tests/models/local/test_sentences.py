import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjudge.core.questions import SupportingSentence
from adjudge.models.local.sentences import find_sentences, remove_spans


@pytest.mark.parametrize(
    "sentences",
    [
        ["It broke. ", "Can you help? ", "Thanks!"],
        ["Dr. Lee paid 3.50 to J. Smith. ", "He left."],
        ['She said "Stop." ', "We stopped."],
        ["A wrapped\r\nline\r\n\r\n", "A paragraph"],
        ["# Title\n", "Items\n", "- one\n", "1. two"],
        ["Agent: hello\n", "Customer: hi"],
        ["壊れました。", "返金してください。"],
    ],
)
def test_text_is_split_at_boundaries(sentences):
    assert [sentence.text for sentence in find_sentences("".join(sentences))] == list(map(str.strip, sentences))


@given(st.text("ab1 .?\n\r#>-:。🙂\ud800"))
def test_offsets_match_text_and_cover_every_letter(text):
    sentences = find_sentences(text)

    assert all(text[sentence.start : sentence.end] == sentence.text for sentence in sentences)
    assert [*filter(str.isalnum, "".join(sentence.text for sentence in sentences))] == [*filter(str.isalnum, text)]


def test_nested_sentence_has_path():
    assert find_sentences({"id": 7, "turns": [[None, " Hi."]]}) == [SupportingSentence("Hi.", 1, 4, ("turns", 0, 1))]


@pytest.mark.parametrize("unit", ["word ", "x"])
def test_text_without_boundary_is_segmented(unit):
    assert max(len(sentence.text) for sentence in find_sentences(unit * 5000)) <= 601


def test_removal_preserves_offsets():
    state = remove_spans({"turns": ("First. Second.",)}, lambda _: [(0, 6)])

    assert find_sentences(state) == [SupportingSentence("Second.", 7, 14, ("turns", 0))]


def test_removing_nothing_returns_equal_state():
    state = {"list": ["a", 1], "tuple": ("b", None)}

    assert remove_spans(state, lambda _: []) == state
