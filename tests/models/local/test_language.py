import pytest

from adjudge.models.local.artifacts import SMALL_REPOSITORY, TOKENIZER_FILE, install_nli_model
from adjudge.models.local.inference import Tokenizer
from adjudge.models.local.language import Languages, detect_languages

GERMAN_SENTENCE, TURKISH_SENTENCE = "Die Lampe ist leider kaputt angekommen.", "Paramı geri istiyorum, lütfen."


@pytest.fixture(scope="module")
def count_tokens():
    return Tokenizer(install_nli_model(SMALL_REPOSITORY, "int8") / TOKENIZER_FILE).count_tokens


@pytest.mark.parametrize(
    "sentences",
    [
        [],
        ["ok"],
        ["12345", "a \ud800 b"],
        ["WHERE IS MY ORDER"],
        ["Please call Joost van der Meer.", "Şebnem Öztürk"],
        ["See https://example.com/de/hilfe and run parse_args()."],
    ],
)
def test_names_and_identifiers_are_english(count_tokens, sentences):
    assert detect_languages(sentences, count_tokens) == Languages()


@pytest.mark.parametrize(
    ("sentences", "codes", "has_english"),
    [
        ([GERMAN_SENTENCE], {"de"}, False),
        (["返金してください。"], {"ja"}, False),
        ([GERMAN_SENTENCE, TURKISH_SENTENCE], {"de", "tr"}, False),
        (["This is about the blue lamp.", TURKISH_SENTENCE], {"tr"}, True),
    ],
)
def test_foreign_sentences_are_detected(count_tokens, sentences, codes, has_english):
    assert detect_languages(sentences, count_tokens) == Languages(frozenset(codes), has_english)
