"""Explanations of a decision, computed from its evidence: the text trace, and counterfactual thresholds."""

import html
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, cast

from adjudge.core.errors import RuleError
from adjudge.core.evidence import Evidence, RequestRecord, Verdict
from adjudge.core.formatting import escape_text, format_cost, format_count
from adjudge.core.policy import Policy
from adjudge.core.questions import (
    ChoiceAnswer,
    CodeSpec,
    Guard,
    NoulAnswer,
    QuestionSpec,
    ScoreAnswer,
    SupportingSentence,
    get_rule_label,
)
from adjudge.rules.evaluation import (
    AnswersByStage,
    EvaluationNode,
    evaluate_evidence,
    evaluate_spec,
    find_refused_ids,
    get_top_label,
    to_verdict,
)

_MAX_LABEL_LENGTH = 100
_MAX_PASSAGE_LENGTH = 160
_MAX_SENTENCE_LENGTH = 1000
_MAX_NOTE_LENGTH = 300
_THRESHOLD_STEP_COUNT = 10_000

type _ThresholdChange = tuple[float, str, str, float, float]
"""The size of the change, the scope, the threshold's keyword, its old value and its new value."""


class Trace(str):
    """A string that rich and notebooks display literally, without interpreting markup."""

    __slots__ = ()

    def __rich__(self) -> object:
        from rich.text import Text

        return Text(str(self))

    def _repr_html_(self) -> str:
        return f'<pre style="line-height:1.25">{html.escape(self)}</pre>'


class _TraceRow(NamedTuple):
    label: str
    verdict: str = ""
    reason: str = ""
    is_note: bool = False


def build_trace(evaluations: Mapping[str, EvaluationNode], evidence: Evidence) -> Trace:
    """Format each evaluation as a tree, followed by the certificates, refusals and cost of `evidence`."""
    models_text = ", ".join(dict.fromkeys(map(format_model_name, evidence.requests)))
    answers = AnswersByStage.from_requests(evidence.requests, evidence.escalates_to)
    trees = {key: list(_iter_rows(node, "", answers, is_last=True, heading=key)) for key, node in evaluations.items()}
    aligned_rows = [row for rows in trees.values() for row in rows if not row.is_note]
    label_width = max((len(row.label) for row in aligned_rows), default=0) + 4
    verdict_width = max([12, *(len(row.verdict) + 3 for row in aligned_rows)])
    lines = []
    for key, rows in trees.items():
        heading = f"{escape_text(key, _MAX_LABEL_LENGTH)}: {escape_text(str(to_verdict(evaluations[key])))}  "
        lines.append(heading.ljust(label_width + verdict_width + 4) + escape_text(models_text))
        lines += [row.label.ljust(label_width) + row.verdict.ljust(verdict_width) + row.reason for row in rows]
        models_text = ""
    for key, certificate in evidence.policy.certificates.items():
        if key in evaluations:
            lines.append(escape_text(f"{key}: certificate {certificate.id}, {certificate.goal}"))
    if refused_ids := [question_id for request in evidence.requests for question_id in find_refused_ids(request)]:
        lines.append(escape_text(f"refused by the model: {', '.join(refused_ids)}"))
    return Trace("\n".join([*map(str.rstrip, lines), _format_footer(evidence)]))


def format_model_name(request: RequestRecord) -> str:
    model = request.model or "unknown version"
    return model if model.startswith(request.provider) else f"{request.provider}/{model}"


def format_reason(node: EvaluationNode) -> str:
    """Format a question's tested value and, if the question is uncertain, the threshold that it did not meet."""
    if (answer := node.answer) is None:
        return ""
    value, thresholds = _get_value_and_thresholds(node)
    if isinstance(answer, NoulAnswer):
        yes_above, no_below = thresholds.values()
        label, threshold = ("yes", yes_above) if yes_above - value <= value - no_below else ("no", no_below)
        suffix = "" if node.is_decided else f", {label} needs {_format_number(threshold)}"
        return f"P(yes) {format_tested_value(node)}{suffix}"
    reason = f"confidence {format_tested_value(node)}"
    if not node.is_decided:
        (threshold,) = thresholds.values()
        reason = f"likeliest {escape_text(get_top_label(node), 40)}; {reason}, needs {_format_number(threshold)}"
    return f"score {answer.score:.2f}, {reason}" if isinstance(answer, ScoreAnswer) else reason


def format_guard(guard: Guard) -> str:
    return escape_text(f"guard {guard.name}: {guard.reason}", _MAX_NOTE_LENGTH)


def format_guards(evaluation: EvaluationNode) -> list[str]:
    """Format each distinct guard of the answers that make `evaluation` uncertain."""
    guards = (leaf.answer.guard for leaf in evaluation.iter_uncertain_leaves() if leaf.answer is not None)
    return [format_guard(guard) for guard in dict.fromkeys(guards) if guard is not None]


def format_uncertainty_note(evaluation: EvaluationNode) -> str:
    """Format the thresholds that an uncertain rule did not meet, followed by its guards, as one line."""
    if evaluation.children:
        leaves = evaluation.iter_uncertain_leaves()
        reasons = "; ".join(f"{get_rule_label(leaf.spec)}: {format_reason(leaf)}" for leaf in leaves)
    else:
        reasons = format_reason(evaluation)
    # `reasons` is truncated separately, so that long labels cannot displace a guard.
    return "; ".join([escape_text(reasons, _MAX_NOTE_LENGTH), *format_guards(evaluation)])


def find_supporting_sentence(evaluation: EvaluationNode) -> SupportingSentence | None:
    """Return the sentence for a decided yes, option or level. A compound rule has that of its first decisive part."""
    if evaluation.verdict is False or not evaluation.is_decided:
        return None
    if not evaluation.children:
        return None if evaluation.answer is None else evaluation.answer.supporting_sentence
    # A question that a predicate short-circuited has an answer if another rule also asks it.
    active_ids = set(map(id, evaluation.iter_active_leaves()))
    leaves = (leaf for leaf in iter_decisive_leaves(evaluation) if id(leaf) in active_ids)
    return next(filter(None, map(find_supporting_sentence, leaves)), None)


def format_tested_value(node: EvaluationNode) -> str:
    """Format the value that the policy tests: P(yes) or a confidence. Predicates and compound rules have none."""
    if node.answer is None:
        return ""
    value, thresholds = _get_value_and_thresholds(node)
    return _format_number(value, *thresholds.values())


def _get_value_and_thresholds(leaf: EvaluationNode) -> tuple[float, dict[str, float]]:
    """Return the value that the policy tests for an answered question, and its thresholds by keyword."""
    answer, policy = leaf.answer, leaf.policy
    if isinstance(answer, NoulAnswer):
        return answer.probability, {"yes_above": policy.noul.yes_above, "no_below": policy.noul.no_below}
    if isinstance(answer, ChoiceAnswer):
        return leaf.confidence or 0.0, {"choice_confidence": policy.choice.min_confidence}
    return leaf.confidence or 0.0, {"score_confidence": policy.score.min_confidence}


def _format_number(value: float, *thresholds: float) -> str:
    """Format `value` with the fewest decimals, from 2 to 6, that preserve its order relative to each threshold."""
    for precision in range(2, 7):
        rounded_value = round(value, precision)
        if all(
            (rounded_value > threshold, rounded_value < threshold) == (value > threshold, value < threshold)
            for threshold in thresholds or [value]
        ):
            break
    return f"{value:.{precision}f}"


def _iter_rows(
    node: EvaluationNode, indent: str, answers: AnswersByStage, *, is_last: bool, heading: str | None = None
) -> Iterator[_TraceRow]:
    # A negated leaf is one row, with the verdict of `node` and the details of its operand.
    detail_node, label = node, _format_label(node, heading)
    if node.spec.kind == "not" and node.spec.name is None and not node.children[0].children:
        detail_node = node.children[0]
        label = f"not {_format_label(detail_node)}"
    prefix, child_indent = indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  ")
    reason = "code" if isinstance(detail_node.spec, CodeSpec) else format_reason(detail_node)
    if detail_node.answer is not None and detail_node.answer.answered_by:
        reason += f", by {escape_text(detail_node.answer.answered_by, _MAX_LABEL_LENGTH)}"
    is_root = not indent and bool(detail_node.children)
    yield _TraceRow(prefix + label, "" if is_root else _format_verdict(node, detail_node, answers), reason)
    for note in _iter_answer_notes(detail_node, answers):
        yield _TraceRow(child_indent + note, is_note=True)
    for child_number, child in enumerate(detail_node.children, 1):
        yield from _iter_rows(child, child_indent, answers, is_last=child_number == len(detail_node.children))


def _iter_answer_notes(leaf: EvaluationNode, answers: AnswersByStage) -> Iterator[str]:
    if (answer := leaf.answer) is None:
        return
    spec = cast(QuestionSpec, leaf.spec)
    if answers.second_stage and answers.second_stage.get(spec.question.key) is answer:
        first_leaf = evaluate_spec(spec, lambda _: None, answers.first_stage, leaf.policy)
        yield f"escalated; the first model returned {format_uncertainty_note(first_leaf)}"
    if answer.guard is not None:
        yield format_guard(answer.guard)
    if (sentence := find_supporting_sentence(leaf)) is not None:
        yield f'"{escape_text(sentence.text, _MAX_SENTENCE_LENGTH)}"'
    elif (passage := answer.passage) is not None:
        yield f'passage {passage.number} of {passage.total}: "{escape_text(passage.text, _MAX_PASSAGE_LENGTH)}"'


def _format_label(evaluation: EvaluationNode, heading: str | None = None) -> str:
    spec = evaluation.spec
    if not evaluation.children:
        return escape_text(get_rule_label(spec), _MAX_LABEL_LENGTH)
    operator = "not" if spec.kind == "not" else f"{spec.kind} of"
    if spec.name is None or spec.name == heading:
        return operator
    return f"{escape_text(spec.name, _MAX_LABEL_LENGTH)} ({operator})"


def _format_verdict(node: EvaluationNode, detail_node: EvaluationNode, answers: AnswersByStage) -> str:
    if node.is_decided or _has_answer(node):
        return escape_text(str(to_verdict(node)), 40)
    if isinstance(detail_node.spec, QuestionSpec):
        return "refused" if detail_node.spec.question.key in answers.refused_keys else "not asked"
    return "not needed" if detail_node.children else "not run"


def _has_answer(evaluation: EvaluationNode) -> bool:
    return evaluation.answer is not None or any(map(_has_answer, evaluation.children))


def _format_footer(evidence: Evidence) -> str:
    if not (requests := evidence.requests):
        return "settled by code, no request"
    cached_count = sum(request.cached for request in requests)
    summary = format_count(len(requests), "request") + (f" ({cached_count} cached)" if cached_count else "")
    token_count = sum(request.usage.input_tokens for request in requests)
    return f"{summary}, {format_count(token_count, 'input token')}, {format_cost(evidence.cost)}"


def iter_decisive_leaves(evaluation: EvaluationNode) -> Iterator[EvaluationNode]:
    """Yield the questions and predicates that determine the verdict of `evaluation`."""
    if not evaluation.children:
        yield evaluation
    for child in evaluation.children:
        if evaluation.spec.kind == "not" or child.truth is evaluation.truth:
            yield from iter_decisive_leaves(child)


@dataclass(frozen=True, slots=True)
class VerdictFlip:
    """A counterfactual: if `threshold` changed from `current` to `to`, the verdict of `rule` would be `verdict`.

    `scope` is the rule's key, or the name of a part that overrides the thresholds.
    """

    rule: str
    scope: str
    threshold: str
    current: float
    to: float
    verdict: Verdict


def find_smallest_flip(evidence: Evidence, key: str, evaluation: EvaluationNode) -> VerdictFlip | None:
    """Find the smallest change of one threshold, to four decimals, that changes a verdict without a new request."""
    nodes = evaluation, evaluate_evidence(replace(evidence, escalates_to=None))[key]
    changes = {change for node in nodes for change in _iter_threshold_changes(node, key, evidence.policy)}
    for _, scope, threshold_name, old_value, new_value in sorted(changes):
        try:
            node = evaluate_evidence(evidence, evidence.policy.for_rule(scope, **{threshold_name: new_value}))[key]
        except RuleError:  # `new_value` is outside the range 0 to 1, or puts `no_below` above `yes_above`.
            continue
        if node.verdict != evaluation.verdict and not node.needs_model:
            return VerdictFlip(key, scope, threshold_name, old_value, new_value, to_verdict(node))
    return None


def _iter_threshold_changes(node: EvaluationNode, scope: str, policy: Policy) -> Iterator[_ThresholdChange]:
    """Yield the changes that set a threshold next to the tested value of an answer under `node`."""
    if node.spec.name is not None and node.spec.name in policy.rules:
        scope = node.spec.name
    for child in node.children:
        yield from _iter_threshold_changes(child, scope, policy)
    if node.answer is not None:
        value, thresholds = _get_value_and_thresholds(node)
        floor_step = math.floor(value * _THRESHOLD_STEP_COUNT)
        for (threshold_name, old_value), offset in product(thresholds.items(), range(-1, 3)):
            new_value = (floor_step + offset) / _THRESHOLD_STEP_COUNT
            yield abs(old_value - new_value), scope, threshold_name, old_value, new_value
