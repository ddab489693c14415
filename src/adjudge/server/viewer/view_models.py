"""The data that the HTML templates display, and the Jinja environment that renders it.

Every verdict comes from the rule evaluator: this module never compares an answer with a threshold. A verdict's
style is the CSS class that sets its colour.
"""

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple, cast

from markupsafe import Markup

from adjudge.core.evidence import Evidence, RequestRecord, Verdict
from adjudge.core.formatting import escape_text, format_cost, format_count, format_timestamp
from adjudge.core.policy import Policy
from adjudge.core.questions import (
    Answer,
    ChoiceAnswer,
    NoulAnswer,
    Question,
    QuestionSpec,
    RuleSpec,
    ScoreAnswer,
    SupportingSentence,
    describe_spec,
    iter_leaves,
)
from adjudge.core.serialization import State
from adjudge.core.state import contains_sentence, format_state
from adjudge.ledger.chain import build_text_key, compute_bucket
from adjudge.ledger.queries import VerdictCount
from adjudge.rules.evaluation import EvaluationNode, evaluate_evidence, evaluate_spec, to_verdict
from adjudge.rules.explanation import find_supporting_sentence, format_model_name, format_reason, iter_decisive_leaves

if TYPE_CHECKING:
    import jinja2

_STYLE_ORDER = ("true", "decided", "false", "uncertain", "failed")
_EXCERPT_LENGTH = 180
_EXCERPT_PREFIX_LENGTH = 40
_BIN_COUNT = 50

type _TextRange = tuple[int, int]


def create_jinja_environment() -> jinja2.Environment:
    """Create an environment that escapes markup and control characters in every value."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adjudge.server.viewer"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "build_text_key": build_text_key,
        "describe_spec": describe_spec,
        "format_cost": format_cost,
        "format_count": format_count,
        "format_integer": "{:,}".format,
        "format_model_name": format_model_name,
        "format_percent": "{:.1%}".format,
        "format_svg_length": "{:.3%}".format,
        "format_timestamp": format_timestamp,
        "get_verdict_style": get_verdict_style,
        "quote_shell": shlex.quote,
    }
    return environment


def _escape_control_characters(value: object) -> object:
    # HTML escaping preserves control characters, which can hide or reorder the adjacent text.
    if isinstance(value, Markup):
        return value
    return "" if value is None else "\n".join(map(escape_text, str(value).split("\n")))


def get_verdict_style(verdict: Verdict) -> str:
    return str(verdict) if isinstance(verdict.value, bool) else verdict.status


def get_probability_or_confidence(evaluation: EvaluationNode) -> float:
    """Return P(yes) for a condition, or the confidence of a choice or a score."""
    answer = evaluation.answer
    return answer.probability if isinstance(answer, NoulAnswer) else cast(float, evaluation.confidence)


def get_rule_thresholds(spec: RuleSpec, policy: Policy) -> dict[str, float]:
    """Return the thresholds that apply to a rule's questions, keyed by keyword."""
    question_types = sorted({leaf.question.type for leaf in iter_leaves(spec) if isinstance(leaf, QuestionSpec)})
    return dict(item for question_type in question_types for item in _get_thresholds(question_type, policy).items())


def _get_thresholds(question_type: str, policy: Policy) -> dict[str, float]:
    """Return the thresholds of a question type in ascending order, keyed by keyword."""
    return {
        "noul": {"no_below": policy.noul.no_below, "yes_above": policy.noul.yes_above},
        "choice": {"choice_confidence": policy.choice.min_confidence},
        "score": {"score_confidence": policy.score.min_confidence},
    }[question_type]


class VerdictInterval(NamedTuple):
    """A range of probability or confidence between two thresholds."""

    start: float
    end: float
    style: str


def _build_intervals(question_type: str, policy: Policy) -> list[VerdictInterval]:
    thresholds = _get_thresholds(question_type, policy).values()
    styles = ("false", "uncertain", "true") if question_type == "noul" else ("uncertain", "decided")
    return list(map(VerdictInterval, [0.0, *thresholds], [*thresholds, 1.0], styles, strict=True))


class AnswerView:
    """One model's answer to the question of `leaf`. In a cascade, `is_final` marks the answer that the verdict uses."""

    def __init__(self, leaf: EvaluationNode, question: Question, request: RequestRecord, answer: Answer) -> None:
        evaluation = evaluate_spec(leaf.spec, lambda index: None, {question.key: answer}, leaf.policy)
        self.model = format_model_name(request)
        self.is_escalated = request.escalated
        self.is_final = answer is leaf.answer
        self.verdict = to_verdict(evaluation)
        self.reason = format_reason(evaluation)
        self.probability_or_confidence = get_probability_or_confidence(evaluation)
        self.intervals = _build_intervals(question.type, evaluation.policy)
        self.option_probabilities = _get_option_probabilities(question, answer)
        self.supporting_sentence = find_supporting_sentence(evaluation)
        self.passage = answer.passage
        self.guard, self.answered_by = answer.guard, answer.answered_by


class RuleTreeNode:
    """A node of an evaluated rule. `verdict` is `None` if short-circuit evaluation skipped it."""

    def __init__(self, evaluation: EvaluationNode, evidence: Evidence, decisive_leaves: list[EvaluationNode]) -> None:
        self.spec = evaluation.spec
        self.answers = list(_iter_answer_views(evaluation, evidence))
        self.children = [RuleTreeNode(child, evidence, decisive_leaves) for child in evaluation.children]
        has_result = evaluation.is_decided or evaluation.answer is not None
        is_evaluated = has_result or any(child.verdict for child in self.children)
        self.verdict: Verdict | None = to_verdict(evaluation) if is_evaluated else None
        self.is_decisive = is_evaluated and any(evaluation is leaf for leaf in decisive_leaves)

    def iter_answers(self) -> Iterator[AnswerView]:
        """Yield the answers of this node and of its descendants."""
        yield from self.answers
        for child in self.children:
            yield from child.iter_answers()


def build_rule_trees(evidence: Evidence) -> dict[str, RuleTreeNode]:
    return {
        key: RuleTreeNode(evaluation, evidence, list(iter_decisive_leaves(evaluation)) if evaluation.children else [])
        for key, evaluation in evaluate_evidence(evidence).items()
    }


def _iter_answer_views(leaf: EvaluationNode, evidence: Evidence) -> Iterator[AnswerView]:
    if not isinstance(leaf.spec, QuestionSpec):
        return
    for request in evidence.requests:
        for question_id, answer in request.answers.items():
            if request.questions[question_id].key == leaf.spec.question.key:
                yield AnswerView(leaf, leaf.spec.question, request, answer)


def _get_option_probabilities(question: Question, answer: Answer) -> list[tuple[str, float]]:
    if isinstance(answer, ChoiceAnswer):
        return sorted(answer.probabilities.items(), key=lambda option: -option[1])
    if isinstance(answer, ScoreAnswer) and question.type == "score":
        return list(zip(question.criteria, answer.probabilities, strict=True))
    return []


class TextSpan(NamedTuple):
    """A substring of a displayed text."""

    text: str
    is_highlighted: bool


def format_state_fields(state: State) -> dict[str, str]:
    """Return the text of each field of a state. A state that is not a mapping is one field with the name ""."""
    if isinstance(state, Mapping):
        return {name: format_state(value) for name, value in state.items()}
    return {} if state is None else {"": format_state(state)}


def highlight_fields(state: State, trees: Iterable[RuleTreeNode]) -> dict[str, list[TextSpan]]:
    """Return each field of `state`, with the supporting sentence or else the passage of each answer highlighted."""
    fields = format_state_fields(state)
    ranges_by_field: dict[str, list[_TextRange]] = defaultdict(list)
    for answer in (answer for tree in trees for answer in tree.iter_answers()):
        # A ledger that was edited can have offsets that do not match the state.
        if answer.supporting_sentence and contains_sentence(state, answer.supporting_sentence):
            name, text_range = _locate_sentence(state, answer.supporting_sentence)
            ranges_by_field[name].append(text_range)
        elif answer.passage:
            for name, text in fields.items():
                if (start := text.find(answer.passage.text)) >= 0:
                    ranges_by_field[name].append((start, start + len(answer.passage.text)))
    return {name: _highlight_ranges(text, ranges_by_field[name]) for name, text in fields.items()}


def _locate_sentence(state: State, sentence: SupportingSentence) -> tuple[str, _TextRange]:
    """Return the name of the field that contains `sentence`, and its range in that field's displayed text."""
    name, value, path = "", state, sentence.path
    if isinstance(state, Mapping):
        name, value, path = str(path[0]), state[path[0]], path[1:]
    # A nested string is displayed in JSON. A truncated copy ends with one quote and one bracket per level.
    suffix_length = len(path) + 1 if path else 0
    start, end = (
        len(format_state(_truncate_value(value, path, offset))) - suffix_length
        for offset in (sentence.start, sentence.end)
    )
    return name, (start, end)


def _truncate_value(value: State, path: Sequence[str | int], offset: int) -> State:
    """Return the part of `value` that precedes `offset` in the string at `path`."""
    if not path:
        return value[:offset]
    key, item = path[0], _truncate_value(value[path[0]], path[1:], offset)
    if isinstance(value, Mapping):
        return dict(takewhile(lambda entry: entry[0] != key, value.items())) | {key: item}
    return [*value[:key], item]


def build_excerpt(state: State, search_text: str | None) -> list[TextSpan]:
    """Return the text around the first match of `search_text`, or else the start of the state."""
    text = " · ".join(format_state_fields(state).values())
    match = re.search(re.escape(search_text), text, re.IGNORECASE) if search_text else None
    return _extract_excerpt(text, match.span() if match else (0, 0))


def build_sentence_excerpt(state: State, tree: RuleTreeNode) -> list[TextSpan]:
    """Return the text around the first supporting sentence of `tree`, or else the start of the state."""
    for answer in tree.iter_answers():
        if answer.supporting_sentence and contains_sentence(state, answer.supporting_sentence):
            name, text_range = _locate_sentence(state, answer.supporting_sentence)
            return _extract_excerpt(format_state_fields(state)[name], text_range)
    return build_excerpt(state, None)


def _extract_excerpt(text: str, highlighted_range: _TextRange) -> list[TextSpan]:
    highlight_start, highlight_end = highlighted_range
    start = highlight_start - _EXCERPT_PREFIX_LENGTH if highlight_start > 2 * _EXCERPT_PREFIX_LENGTH else 0
    end = start + _EXCERPT_LENGTH
    spans = _highlight_ranges(text[start:end], [(highlight_start - start, highlight_end - start)])
    ellipsis = [TextSpan("…", False)]
    return (ellipsis if start else []) + spans + (ellipsis if end < len(text) else [])


def _highlight_ranges(text: str, ranges: Iterable[_TextRange]) -> list[TextSpan]:
    spans, offset = [], 0
    for start, end in sorted(ranges):
        spans += [TextSpan(text[offset:start], False), TextSpan(text[max(start, offset) : end], True)]
        offset = max(offset, end)
    return [span for span in [*spans, TextSpan(text[offset:], False)] if span.text]


class HistogramSegment(NamedTuple):
    """The answers of one style in the bin from `start` to `end`. `top` and `height` are fractions of the chart."""

    start: float
    end: float
    top: float
    height: float
    style: str
    answer_count: int


class Histogram:
    """The distribution of one question's answers over probability or confidence, from (leaf, answer count) pairs."""

    def __init__(self, leaf_counts: list[tuple[EvaluationNode, int]]) -> None:
        bins: list[Counter[str]] = [Counter() for _ in range(_BIN_COUNT)]
        for leaf, answer_count in leaf_counts:
            index = min(compute_bucket(get_probability_or_confidence(leaf)) * _BIN_COUNT // 200, _BIN_COUNT - 1)
            bins[index][get_verdict_style(to_verdict(leaf))] += answer_count
        self.question = cast(QuestionSpec, leaf_counts[0][0].spec).question
        self.intervals = _build_intervals(self.question.type, leaf_counts[0][0].policy)
        self.segments = list(_iter_segments(bins))
        self.counts_by_style = sum(bins, Counter[str]())


def build_histograms(leaf_counts: Iterable[tuple[EvaluationNode, int]]) -> list[Histogram]:
    """Build one histogram per question, from pairs of an evaluated leaf and its answer count."""
    leaf_counts_by_question = defaultdict(list)
    for leaf, answer_count in leaf_counts:
        if isinstance(leaf.spec, QuestionSpec) and leaf.answer is not None:
            leaf_counts_by_question[leaf.spec.question.key].append((leaf, answer_count))
    return list(map(Histogram, leaf_counts_by_question.values()))


def _iter_segments(bins: list[Counter[str]]) -> Iterator[HistogramSegment]:
    max_answer_count = max(counts.total() for counts in bins)
    for index, counts in enumerate(bins):
        # Most answers are near 0 or 1, so the uncertain ones would be invisible on a linear scale.
        bin_height, top = math.sqrt(counts.total() / max_answer_count), 1.0
        for style, answer_count in sorted(counts.items()):
            height = bin_height * answer_count / counts.total()
            top -= height
            yield HistogramSegment(index / _BIN_COUNT, (index + 1) / _BIN_COUNT, top, height, style, answer_count)


class VerdictFrequency(NamedTuple):
    """The number of a rule's verdicts that have one status and value."""

    status: str
    value: str
    style: str
    verdict_count: int


def count_verdicts_by_rule(aggregates: Iterable[VerdictCount]) -> dict[str, list[VerdictFrequency]]:
    """Sum the aggregates over their buckets. Rules are sorted by name, and verdicts by style and descending count."""
    counts: Counter[tuple[str, str, str]] = Counter()
    for row in aggregates:
        counts[row.rule, row.status, row.value] += row.verdict_count
    frequencies = defaultdict(list)
    for (rule, status, value), count in counts.most_common():
        style = value if value in ("true", "false") else status
        frequencies[rule].append(VerdictFrequency(status, value, style, count))
    return {
        rule: sorted(frequencies[rule], key=lambda item: _STYLE_ORDER.index(item.style)) for rule in sorted(frequencies)
    }
