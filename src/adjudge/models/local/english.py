"""Word lists and grammar heuristics for English.

An NLI model requires a declarative hypothesis, so `to_statement` rewrites questions and phrases.
"""

import re
from collections.abc import Sequence


def _build_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


BE_FORMS = _build_word_set("is are was were am")
AUXILIARIES = BE_FORMS | _build_word_set(
    "do does did has have had can cannot could will would should shall may might must"
)
ARTICLES = _build_word_set("a an the")
DEMONSTRATIVES = _build_word_set("this that these those")
DETERMINERS = (
    ARTICLES | DEMONSTRATIVES | _build_word_set("any all some every each both my our your his her their its no")
)
PRONOUNS = _build_word_set(
    "i you he she it we they there anyone anybody anything someone somebody something everyone everything "
    "nobody nothing"
)
PREPOSITIONS = _build_word_set("about at by for from in into on to with without under over as like within")
ADVERBS = _build_word_set("not very too so still already really also ever never more less quite only just")

TEXT_NOUNS = _build_word_set(
    "text message email e-mail mail ticket comment post review note document passage letter tweet article "
    "report request reply response answer conversation chat transcript sms listing description question"
)
"""Nouns that refer to the premise itself."""

SUBJECT_NOUNS = TEXT_NOUNS | _build_word_set(
    "customer user writer author sender client person reviewer caller speaker agent buyer patient candidate "
    "product order service issue problem account payment card parcel package team app item bank support "
    "company business listings products records texts messages two"
)
"""Nouns that are common in the grammatical subject of a rule's sentence."""

REPORTING_VERBS = _build_word_set(
    "ask mention say contain include request express describe report discuss refer talk state threaten "
    "complain demand thank offer promise name show use give provide apologise apologize indicate suggest "
    "cite specify reveal disclose praise insult recommend concern involve sound"
)
"""Verbs that describe the content of a text. Negating one states that the content is absent."""

VERBS = REPORTING_VERBS | _build_word_set(
    "want need have seem look feel make get take know think like love hate work require try plan intend wish "
    "cancel agree accept claim relate belong match appear come go pay buy sell mean imply violate break fail "
    "arrive receive deal speak tell explain seek promote advertise lack exceed meet fit affect crash face"
)

AUTHOR_VERBS = _build_word_set(
    "can cannot can't wants needs threatens feels plans intends thinks likes loves hates wishes"
)
"""Verbs whose implicit subject is the text's author."""

PARTICIPLES = _build_word_set("been written broken sent made taken given stolen lost done paid sold known")

ADJECTIVES = _build_word_set(
    "spam urgent angry happy sad calm rude polite good bad poor fair great low medium high safe toxic late "
    "neutral mild severe minor major small large short long easy hard fine okay ok upset true false "
    "sarcastic excellent moderate unhappy mixed fake genuine"
)
ADJECTIVE_SUFFIXES = ("ous", "ful", "less", "ive", "able", "ible", "ical", "ish", "ied", "ed")

_TEXT_SUBJECT, _AUTHOR_SUBJECT = "This message", "The writer"

_IMPERATIVE_PREFIX_PATTERN = re.compile(r"^(identify|determine|decide|check|say|tell me|judge) (if|whether) ", re.I)
_TRAILING_QUESTION_PATTERN = re.compile(r"(?P<prefix>.*[.:,]\s+)(?P<question>[^.:,]+)", re.DOTALL)
_NEGATED_AUXILIARY_PATTERN = re.compile(
    r"\b(is|are|was|were|do|does|did|has|have|had|could|would|should)n['’]t\b", re.I
)
_SUBJECT_START_WORDS = DETERMINERS | PRONOUNS


def to_statement(instructions: str) -> str:
    """Convert a yes/no question, verb phrase, noun phrase or statement to a declarative sentence."""
    text = _IMPERATIVE_PREFIX_PATTERN.sub("", " ".join(instructions.split()))
    question, separator, explanation = text.partition("? ")
    if separator and _is_inverted(question.split()):
        return f"{to_statement(question + '?')} {explanation}"
    words = text.rstrip("?.! ").split()
    if not words:
        return text
    if _is_inverted(words) and (text.endswith("?") or words[1].lower() in _SUBJECT_START_WORDS - {"a", "an", "no"}):
        return format_sentence(undo_inversion(words))
    if text.endswith("?") and (match := _TRAILING_QUESTION_PATTERN.fullmatch(text[:-1])):
        return _build_prefixed_statement(match["prefix"], match["question"].split())
    if _is_predicate(words):
        subject = _AUTHOR_SUBJECT if words[0].lower() in AUTHOR_VERBS else _TEXT_SUBJECT
        return format_sentence(f"{subject} {lowercase_initial(' '.join(words))}")
    if is_sentence(text) or (text[0].isupper() and text.endswith(".") and len(words) > 1):
        return format_sentence(text.rstrip("? "))
    return _build_topic_statement(" ".join(words))


def _build_topic_statement(phrase: str) -> str:
    """Return "This message is <phrase>." or "This message is about <phrase>.", as the phrase requires."""
    first_word = phrase.split()[0].lower()
    is_complement = is_adjective(phrase) or first_word in {"a", "an", "about", "written", "related"}
    return format_sentence(f"{_TEXT_SUBJECT} is {'' if is_complement else 'about '}{lowercase_initial(phrase)}")


def undo_inversion(words: Sequence[str]) -> str:
    """Undo subject-auxiliary inversion: "does she ask" becomes "she asks"."""
    auxiliary, clause = _NEGATED_AUXILIARY_PATTERN.sub(r"\1", words[0]).lower(), words[1:]
    subject_length = _count_subject_words([word.lower() for word in clause], auxiliary)
    if auxiliary in {"do", "does", "did"} and 1 < subject_length < len(clause) and clause[subject_length] in ARTICLES:
        # An article starts the object, so the preceding word is the verb, although it can also be a noun.
        subject_length -= 1
    subject, predicate = clause[:subject_length], clause[subject_length:]
    if auxiliary in {"do", "does"} and predicate and not _is_adverb(predicate[0]):
        # The word after a demonstrative may be a noun, so it is conjugated only if it is in VERBS.
        is_verb = predicate[0] in VERBS or subject[-1].lower() not in DEMONSTRATIVES
        verb = conjugate_third_person(predicate[0]) if auxiliary == "does" and is_verb else predicate[0]
        return " ".join([*subject, verb, *predicate[1:]])
    return " ".join([*subject, auxiliary, *predicate])


def is_sentence(text: str) -> bool:
    """Return whether `text` has a subject and a finite verb, by a heuristic."""
    words = re.findall(r"[\w'’]+", text.lower())
    if len(words) < 2:
        return False
    if words[0] in PRONOUNS or any(map(_is_auxiliary, words[1:5])):
        return True
    if words[0] in DETERMINERS - {"a", "an", "any", "all"}:
        return len(words) > 2
    is_list = bool(re.match(r"(\S+\s+){0,2}(\S+,|and\b|or\b)", text))
    is_prose = text[0].isupper() and text.endswith(".") and len(words) > 2 and words[1].endswith(("ed", "s"))
    has_verb = any(map(_is_finite_verb, words[1:-1][:3])) or (is_prose and words[2] not in PREPOSITIONS)
    return has_verb and not is_list


def is_adjective(phrase: str) -> bool:
    words = [word for word in phrase.lower().split() if not _is_adverb(word) and word != "somewhat"]
    return len(words) == 1 and (words[0] in ADJECTIVES or words[0].endswith(ADJECTIVE_SUFFIXES))


def conjugate_third_person(verb: str) -> str:
    if verb == "have":
        return "has"
    if re.search(r"[^aeiou]y$", verb):
        return f"{verb[:-1]}ies"
    return verb + ("es" if verb.endswith(("s", "sh", "ch", "x", "z", "o")) else "s")


def format_sentence(text: str) -> str:
    text = text.strip()
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", '."')) else ".")


def lowercase_initial(text: str) -> str:
    """Lower-case the first letter, unless `text` starts with an acronym or the pronoun "I"."""
    return text if text[1:2].isupper() or text.startswith("I ") else text[:1].lower() + text[1:]


def _build_prefixed_statement(prefix: str, words: list[str]) -> str:
    clause = undo_inversion(words) if _is_inverted(words) else " ".join(words)
    return format_sentence(prefix + (format_sentence(clause) if prefix.rstrip().endswith(".") else clause))


def _count_subject_words(words: Sequence[str], auxiliary: str) -> int:
    """Return the word count of the subject at the start of `words`, the lower-case words after `auxiliary`."""
    if len(words) <= 2 or words[0] in PRONOUNS:
        return len(words) if words[0] in ARTICLES else 1
    is_main_verb_required = auxiliary not in BE_FORMS | {"has", "have", "had"}
    is_predicate_start = _is_verb_phrase_start if is_main_verb_required else _is_complement_start
    indexes = range(2 if words[0] in DETERMINERS - DEMONSTRATIVES else 1, len(words))
    noun_end = next((index for index in indexes if words[index] not in SUBJECT_NOUNS), len(words) - 1)
    predicate_start = next((index for index in indexes if is_predicate_start(words, index)), None)
    has_final_noun = words[noun_end - 1] in SUBJECT_NOUNS and words[noun_end] not in {"of", "and", "or", "to"}
    if predicate_start is not None and (is_main_verb_required or predicate_start <= noun_end or not has_final_noun):
        return predicate_start
    return noun_end if has_final_noun or is_main_verb_required else len(words) - 1


def _is_verb_phrase_start(words: Sequence[str], index: int) -> bool:
    next_word = words[index + 1] if index + 1 < len(words) else ""
    is_noun = words[index] in SUBJECT_NOUNS and next_word in VERBS
    return (words[index] in VERBS or words[index] == "be" or _is_adverb(words[index])) and not is_noun


def _is_complement_start(words: Sequence[str], index: int) -> bool:
    previous_word, word = words[index - 1], words[index]
    if previous_word in ARTICLES | PREPOSITIONS | {"of", "and", "or"} or (previous_word, word) == ("answer", "to"):
        return False
    if word in ARTICLES | PREPOSITIONS | PARTICIPLES or _is_adverb(word):
        return True
    next_word = words[index + 1] if index + 1 < len(words) else ""
    is_modifier = word in SUBJECT_NOUNS or next_word in TEXT_NOUNS
    return (word.endswith("ing") or is_adjective(word)) and not is_modifier


def _is_inverted(words: Sequence[str]) -> bool:
    return len(words) > 2 and _is_auxiliary(words[0].lower())


def _is_predicate(words: Sequence[str]) -> bool:
    first_word = words[0].lower()
    second_word = words[1].lower() if len(words) > 1 else ""
    has_object = first_word.endswith("s") and second_word in DETERMINERS and first_word not in _SUBJECT_START_WORDS
    return bool(second_word) and (_is_finite_verb(first_word) or has_object) and not _is_auxiliary(second_word)


def _is_auxiliary(word: str) -> bool:
    return word in AUXILIARIES or word.endswith(("n't", "n’t"))


_FINITE_VERBS = frozenset(map(conjugate_third_person, VERBS))


def _is_finite_verb(word: str) -> bool:
    return _is_auxiliary(word) or word in _FINITE_VERBS


def _is_adverb(word: str) -> bool:
    return word in ADVERBS or (word.endswith("ly") and word not in {"reply", "apply", "imply", "family"})
