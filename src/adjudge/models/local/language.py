"""Detect the languages of a text, sentence by sentence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from adjudge.models.local.text import TokenCounter

# Nigerian Pidgin is the usual label of informal English, and "zxx" is that of markup and identifiers.
_ENGLISH_LABELS = frozenset({"en", "pcm", "zxx"})
_LANGUAGE_BY_DIALECT = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar"}
# A short text is weak evidence, so another language must be this many times as probable as English. The first value
# applies if each word is one token of an English vocabulary, and the second from `_NON_ENGLISH_TOKENS_PER_WORD` up.
_MAX_REQUIRED_RATIO, _MIN_REQUIRED_RATIO = 300.0, 3.0
_NON_ENGLISH_TOKENS_PER_WORD = 2.0
_MIN_MINORITY_WORDS = 3
_MIN_LETTER_COUNT = 2
_MAX_NAME_PARTICLE_LENGTH = 3
_NON_LATIN_PATTERN = re.compile(r"[^\W\d_\x00-\u024f\u1e00-\u1eff]{3,}")
_IDENTIFIER_PATTERN = re.compile(r"[0-9_/@=<>{}\[\]|\\`]|[A-Za-z][.:][A-Za-z]|[a-z][A-Z]|^\W+$")


@dataclass(frozen=True, slots=True)
class Languages:
    """The ISO 639 codes of a text's languages other than English, and whether it also has an English sentence."""

    non_english_codes: frozenset[str] = frozenset()
    has_english: bool = True


def detect_languages(sentences: Sequence[str], count_tokens: TokenCounter) -> Languages:
    """Classify each sentence without its names and identifiers. `count_tokens` uses an English vocabulary."""
    samples = {part for sentence in sentences for part in _split_scripts(_remove_names(sentence))} - {""}
    if not samples:
        samples = {" ".join(_split_words(" ".join(sentences)))} - {""}
    code_by_sample = {sample: _classify_sample(sample, count_tokens) for sample in samples}
    has_english = "en" in code_by_sample.values()
    non_english_codes = {
        code
        for sample, code in code_by_sample.items()
        if code != "en"
        and (not has_english or len(sample.split()) >= _MIN_MINORITY_WORDS or _NON_LATIN_PATTERN.search(sample))
    }
    return Languages(frozenset(non_english_codes), has_english or not non_english_codes)


def _split_scripts(sample: str) -> tuple[str, str]:
    """Separate the words in other scripts from those in Latin, unless they are the majority."""
    other_text = " ".join(_NON_LATIN_PATTERN.findall(sample))
    return (sample, "") if 2 * len(other_text) > len(sample) else (_NON_LATIN_PATTERN.sub("", sample), other_text)


def _split_words(sentence: str) -> list[str]:
    return [word for word in sentence.split() if not (word.isascii() and _IDENTIFIER_PATTERN.search(word))]


def _remove_names(sentence: str) -> str:
    """Remove the capitalised words after the first. A sentence that is only a name becomes empty."""
    words = _split_words(sentence.lower() if sentence.isupper() else sentence)
    other_words = [word for word in words[1:] if not word[0].isupper()]
    has_only_particles = all(word.islower() and len(word) <= _MAX_NAME_PARTICLE_LENGTH for word in other_words)
    if words and words[0][0].isupper() and words[-1][0].isupper() and has_only_particles:
        return ""
    return " ".join([*words[:1], *other_words])


def _classify_sample(sample: str, count_tokens: TokenCounter) -> str:
    if sum(map(str.isalpha, sample)) < _MIN_LETTER_COUNT:
        return "en"
    ranking = load_identifier().rank(sample)
    code, probability = ranking[0]
    if code in _ENGLISH_LABELS:
        return "en"
    words = re.findall(r"\w+", sample)
    excess_tokens = count_tokens(" ".join(words)) / max(1, len(words)) - 1
    has_non_ascii_letters = not "".join(words).isascii()
    weight = 1.0 if has_non_ascii_letters else min(1.0, excess_tokens / (_NON_ENGLISH_TOKENS_PER_WORD - 1))
    required_ratio = _MAX_REQUIRED_RATIO * (_MIN_REQUIRED_RATIO / _MAX_REQUIRED_RATIO) ** weight
    english_probability = max(value for label, value in ranking if label in _ENGLISH_LABELS)
    return _LANGUAGE_BY_DIALECT.get(code, str(code)) if probability > required_ratio * english_probability else "en"


@cache
def load_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
