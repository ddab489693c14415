"""Estimate a request's token count without a tokenizer, so that planning loads nothing."""

import math
import re

from adjudge.core.questions import ChoiceQuestion
from adjudge.models.base import Request
from adjudge.models.local.claims import build_nli_inputs
from adjudge.models.local.hypotheses import MAX_EXHAUSTIVE_OPTIONS, TOP_K_OPTIONS, get_attribute_hypothesis
from adjudge.models.local.text import MAX_SEQUENCE_LENGTH, MAX_WINDOW_TOKENS, render_state

# Approximates SentencePiece: a token is a common word, part of a rare word, a few digits or one other character.
_TOKEN_PATTERN = re.compile(r"[A-Z]?[a-z]{1,11}|[A-Z]{1,4}|\d{1,3}|[\u00c0-\u052f]{1,3}|\S")
# [CLS] premise [SEP] hypothesis [SEP]
_SPECIAL_TOKEN_COUNT = 3
# The mean fractions of a window that are filled, and that the next window repeats, when it ends at a sentence.
_FILLED_FRACTION, _REPEATED_FRACTION = 0.93, 0.19


def estimate_input_tokens(request: Request) -> int:
    """Estimate the tokens of every pair of a window and a hypothesis."""
    total = 0.0
    shared_token_count = _estimate_tokens(render_state(request.state))
    for question in request.questions.values():
        state, hypotheses = build_nli_inputs(request.state, question)
        premise_tokens = shared_token_count if state is request.state else _estimate_tokens(render_state(state))
        if isinstance(question, ChoiceQuestion) and len(hypotheses) > MAX_EXHAUSTIVE_OPTIONS:
            hypotheses = hypotheses[:TOP_K_OPTIONS]
        for hypothesis in filter(None, (*hypotheses, get_attribute_hypothesis(question))):
            total += _estimate_pair_tokens(premise_tokens, _estimate_tokens(hypothesis.text) + _SPECIAL_TOKEN_COUNT)
    return math.ceil(total)


def _estimate_pair_tokens(premise_tokens: int, hypothesis_tokens: int) -> float:
    if premise_tokens + hypothesis_tokens <= MAX_SEQUENCE_LENGTH:
        return premise_tokens + hypothesis_tokens
    repeated_tokens = MAX_WINDOW_TOKENS * _REPEATED_FRACTION
    stride_tokens = MAX_WINDOW_TOKENS * _FILLED_FRACTION - repeated_tokens
    window_count = math.ceil((premise_tokens - repeated_tokens) / stride_tokens)
    return premise_tokens + (window_count - 1) * repeated_tokens + window_count * hypothesis_tokens


def _estimate_tokens(text: str) -> int:
    return _TOKEN_PATTERN.subn("", text)[1]
