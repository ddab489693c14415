"""Recognise a condition that asks whether one field of a state supports another, which is the NLI task itself."""

import re
from collections.abc import Mapping, Sequence

from frozendict import frozendict

from adjudge.core.questions import NoulQuestion, Question
from adjudge.core.serialization import State
from adjudge.models.local.hypotheses import Hypothesis, cache_by_question, get_hypotheses
from adjudge.models.local.sentences import find_sentences
from adjudge.models.local.text import render_state, split_identifier

_PASSIVE_PATTERN = re.compile(
    r"(?P<claim>.+?) (?:(?:is|are) (?P<negation>not )?(?:\w+ly )?(?:(?:supported|entailed|implied|backed(?: up)?|"
    r"confirmed|substantiated) by|grounded (?:in|by)|faithful to|true according to)|follows? from) (?P<source>.+)",
    re.I,
)
_ACTIVE_PATTERN = re.compile(
    r"(?P<source>.+?) (?:do(?:es)? (?P<negation>not ))?(?:\w+ly )?"
    r"(?:support|entail|impl(?:y|ie)|confirm|substantiate|backs? up)s? (?P<claim>.+)",
    re.I,
)


def build_nli_inputs(state: State, question: Question) -> tuple[State, Sequence[Hypothesis | None]]:
    """Return the premise and the hypotheses. For a claim and its source, they are the source and each sentence."""
    if isinstance(state, Mapping) and (match := _match_relation(question)):
        claim_key, source_key = (_find_field(state, match[group]) for group in ("claim", "source"))
        if claim_key and source_key and claim_key != source_key and (sentences := find_sentences(state[claim_key])):
            first_text, *other_texts = (render_state(sentence.text) for sentence in sentences)
            is_negated = bool(match["negation"])
            # Each further sentence is a criterion: the claim is unsupported if any sentence is not entailed.
            criteria = (Hypothesis(text, is_negated=True, is_exclusion=not is_negated) for text in other_texts)
            return frozendict({source_key: state[source_key]}), [Hypothesis(first_text, is_negated), *criteria]
    return state, get_hypotheses(question)


@cache_by_question
def _match_relation(question: Question) -> re.Match[str] | None:
    if not isinstance(question, NoulQuestion) or question.criteria or not (hypothesis := get_hypotheses(question)[0]):
        return None
    return _PASSIVE_PATTERN.fullmatch(hypothesis.text) or _ACTIVE_PATTERN.fullmatch(hypothesis.text)


def _find_field(state: Mapping[str, State], phrase: str) -> str | None:
    """Return the key whose name is `phrase`, apart from up to four words before it such as "every claim in the"."""
    words = " ".join(re.findall(r"[^\W_]+", phrase.lower()))
    keys = [key for key in state if re.fullmatch(rf"(\w+ ){{0,4}}{re.escape(split_identifier(key).lower())}s?", words)]
    return max(keys, key=len, default=None)
