"""The viewer's application: its routes, page handlers, threshold preview, review queue and background jobs."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from threading import Condition, Thread
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urlencode

from cachetools import TTLCache
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from adjudge.core.errors import AdjudgeError, InputError, NotInLedger, StorageError
from adjudge.core.evidence import CodeRecord, Recorded
from adjudge.core.policy import Policy, Thresholds
from adjudge.core.questions import Answer, ChoiceAnswer, ChoiceQuestion, NoulAnswer, QuestionSpec, RuleSpec, ScoreAnswer
from adjudge.core.serialization import get_type_adapter
from adjudge.ledger.analysis import DEFAULT_MAX_EXAMPLES, Transition, WhatIfResult, simulate_policy
from adjudge.ledger.chain import NO_BUCKET, build_text_key, compute_bucket
from adjudge.ledger.ledger import Ledger
from adjudge.ledger.queries import Filters, VerdictCount
from adjudge.ledger.reviews import ReviewRequest
from adjudge.rules.evaluation import evaluate_evidence, evaluate_spec, to_verdict
from adjudge.rules.labels import Label, get_valid_labels
from adjudge.server.http import BROWSER_SECURITY_HEADERS, AccessMiddleware, ViewerCredentials
from adjudge.server.viewer.view_models import (
    Histogram,
    build_excerpt,
    build_histograms,
    build_rule_trees,
    build_sentence_excerpt,
    count_verdicts_by_rule,
    create_jinja_environment,
    get_rule_thresholds,
    highlight_fields,
)

_RUNS_PER_PAGE = 20
_DECISIONS_PER_PAGE = 50
_MAX_REPLAYED_DECISIONS = 200
_POLL_TIMEOUT_SECONDS = 0.05
_RESULT_TTL_SECONDS = 10
_MAX_STORED_RESULTS = 64
_SHORTCUT_KEYS = "1234567890"
_DECISION_ID_PATTERN = re.compile(r"\s*([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})\s*", re.IGNORECASE)


def create_viewer_app(open_ledger: Callable[[], Ledger], credentials: ViewerCredentials) -> ASGIApp:
    """Create the application. Each request opens the ledger, so no page blocks another page or an erasure."""
    jobs, environment = BackgroundJobs(open_ledger), create_jinja_environment()
    environment.globals["build_url"] = partial(build_url, credentials.root_path)
    # The templates and the record validator are compiled now, so that the first page does not wait for them.
    templates = {name.removesuffix(".html"): environment.get_template(name) for name in environment.list_templates()}
    get_type_adapter(Recorded)

    def handle_request(handler: PageHandler, request: Request) -> Response:
        with open_ledger() as ledger:
            page = _call_handler(handler, PageContext(request, ledger, jobs, credentials.root_path))
        if isinstance(page, Response):
            return page
        return HTMLResponse(templates[page.template].render(page.variables, ledger_name=ledger.name), page.status_code)

    handlers: list[tuple[str, str, PageHandler]] = [
        ("GET", "/", show_runs),
        ("GET", "/runs/{run}", show_run),
        ("GET", "/runs/{run}/thresholds", show_thresholds),
        ("GET", "/decisions", show_decisions),
        ("GET", "/decisions/{decision_id}", show_decision),
        ("GET", "/erased", show_erased_decisions),
        ("GET", "/review", show_review_queue),
        ("POST", "/review/{decision_id}", submit_review),
        ("GET", "/compare", show_comparison),
        ("GET", "/verify", show_verification),
        ("GET", "/{unknown:path}", show_not_found),
    ]
    static_files = Mount("/static", StaticFiles(packages=[("adjudge.server.viewer", "static")]))
    routes = [Route(path, partial(handle_request, handler), methods=[method]) for method, path, handler in handlers]
    app = Starlette(routes=[Mount(credentials.root_path, routes=[static_files, *routes])])
    return AccessMiddleware(app, credentials, BROWSER_SECURITY_HEADERS)


def _call_handler(handler: PageHandler, context: PageContext) -> Page | Response:
    try:
        try:
            context.ledger.head()
        except InputError:
            return Page("no_ledger")
        return handler(context)
    except NotInLedger as error:
        return _build_error_page("Not in the ledger", error, 404)
    except StorageError as error:
        return _build_error_page("The ledger cannot be read", error, 503)
    except AdjudgeError as error:
        return _build_error_page("Invalid request", error, 400)


@dataclass(frozen=True)
class PageContext:
    """The input of a page handler."""

    request: Request
    ledger: Ledger
    jobs: BackgroundJobs
    root_path: str

    def get_text(self, name: str) -> str | None:
        """Return a path or query parameter, or `None` if it is missing or blank."""
        value: str = self.request.path_params.get(name) or self.request.query_params.get(name, "")
        return value if value.strip() else None

    def get_number[T: (int, float)](self, name: str, number_type: type[T]) -> T | None:
        """Parse a parameter as `number_type`, or raise `InputError`. Return `None` if it is missing or blank."""
        text = self.get_text(name)
        try:
            return None if text is None else number_type(text)
        except ValueError:
            expected_description = "an integer" if number_type is int else "a number"
            raise InputError(f'{name} must be {expected_description}; got "{text}".') from None


class Page:
    """The output of a page handler: a template's name without its extension, a status, and the variables."""

    def __init__(self, template: str, status_code: int = 200, /, **variables: object) -> None:
        self.template, self.status_code, self.variables = template, status_code, variables


type PageHandler = Callable[[PageContext], Page | Response]


def build_url(root_path: str, /, *segments: str, **query: object) -> str:
    """Build a URL under `root_path`, omitting query parameters that are `None`."""
    path = "/".join(quote(segment, safe="") for segment in segments)
    query_string = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{root_path}/{path}?{query_string}" if query_string else f"{root_path}/{path}"


def _build_error_page(title: str, message: object, status_code: int) -> Page:
    return Page("error", status_code, title=title, message=message)


def _find_rule_key(decision: Recorded, rule: str) -> str:
    """Return the rule key that the ledger's index stores as `rule`."""
    for key in decision.evidence.rules:
        if build_text_key(key) == rule:
            return key
    raise NotInLedger(f'The decision {decision.decision_id} has no rule "{rule}".')


def show_not_found(context: PageContext) -> Page:
    return _build_error_page("There is no such page", "Check the URL, or start from the list of runs.", 404)


def show_runs(context: PageContext) -> Page:
    runs = context.ledger.runs(limit=_RUNS_PER_PAGE + 1, older_than=context.get_text("older_than"))
    rows = [(run, context.ledger.read_first_decision(run.run)) for run in runs[:_RUNS_PER_PAGE]]
    return Page("runs", rows=rows, next_cursor=runs[_RUNS_PER_PAGE - 1].run if len(runs) > _RUNS_PER_PAGE else None)


def show_run(context: PageContext) -> Page:
    run = context.ledger.read_run_summary(context.get_text("run") or "")
    first_decision = context.ledger.read_first_decision(run.run)
    specs = {build_text_key(key): spec for key, spec in first_decision.evidence.rules.items()} if first_decision else {}
    counts = count_verdicts_by_rule(context.ledger.read_verdict_counts(run.run))
    older_runs = context.ledger.runs(limit=1, older_than=run.run)
    return Page("run", run=run, first_decision=first_decision, specs=specs, counts=counts, older_runs=older_runs)


def show_decisions(context: PageContext) -> Page | Response:
    ledger, cursor = context.ledger, context.get_number("below", int)
    filters = {name: value for name in Filters._fields if (value := context.get_text(name))}
    if id_match := _DECISION_ID_PATTERN.fullmatch(filters.get("text", "")):
        with suppress(InputError):  # An unknown id is searched for as text.
            ledger.why(id_match[1])
            return RedirectResponse(build_url(context.root_path, "decisions", id_match[1]), 303)
    if "run" in filters:
        filters["run"] = ledger.read_run_summary(filters["run"]).run
    search_result = ledger.search_decisions(filters, limit=_DECISIONS_PER_PAGE, below=cursor)
    runs = ledger.runs(limit=_RUNS_PER_PAGE)
    return Page(
        "decisions",
        filters=filters,
        cursor=cursor,
        search_result=search_result,
        rows=[(decision, build_excerpt(decision.state, filters.get("text"))) for decision in search_result.decisions],
        runs=runs,
        rules=sorted({rule for run in runs for rule in run.statuses}),
        is_subject_id="text" in filters and any(ledger.log(subject=filters["text"])),
    )


def show_decision(context: PageContext) -> Page:
    explanation = context.ledger.why(context.get_text("decision_id") or "")
    decision = explanation.decision
    trees = build_rule_trees(explanation.evidence) if decision.error is None else {}
    fields = highlight_fields(decision.state, trees.values())
    return Page("decision", explanation=explanation, decision=decision, trees=trees, fields=fields)


def show_erased_decisions(context: PageContext) -> Page:
    decisions = list(islice(context.ledger.erased(newest_first=True), _DECISIONS_PER_PAGE + 1))
    return Page("erased", decisions=decisions[:_DECISIONS_PER_PAGE], has_more=len(decisions) > _DECISIONS_PER_PAGE)


def show_comparison(context: PageContext) -> Page:
    runs = context.ledger.runs(limit=_RUNS_PER_PAGE)
    first_id, second_id, diff, is_pending = context.get_text("first"), context.get_text("second"), None, False
    if first_id and second_id:
        run_ids = context.ledger.read_run_summary(first_id).run, context.ledger.read_run_summary(second_id).run
        diff = context.jobs.poll_result(run_ids, lambda ledger: ledger.diff(*run_ids, examples=_DECISIONS_PER_PAGE))
        (first_id, second_id), is_pending = run_ids, diff is None
    return Page("compare", runs=runs, first_id=first_id, second_id=second_id, diff=diff, is_pending=is_pending)


def show_verification(context: PageContext) -> Page:
    head, is_requested = context.get_text("head"), "head" in context.request.query_params
    result = context.jobs.poll_result(("verify", head), lambda ledger: ledger.verify(head)) if is_requested else None
    return Page("verify", head=head, result=result, is_pending=is_requested and result is None)


def show_thresholds(context: PageContext) -> Page:
    run = context.ledger.read_run_summary(context.get_text("run") or "")
    rule = context.get_text("rule") or min(run.statuses)
    values = {name: context.get_number(name, float) for name in Thresholds.__annotations__}
    overrides = {name: value for name, value in values.items() if value is not None}
    return Page("thresholds", run=run, rule=rule, preview=ThresholdPreview(context.ledger, run.run, rule, overrides))


class ThresholdPreview:
    """A rule's recorded answers in one run, re-evaluated under other thresholds.

    A threshold that is not in `overrides` is read from the latest decision. `result` may cover fewer than
    `verdict_count` verdicts.
    """

    def __init__(self, ledger: Ledger, run_id: str, rule: str, overrides: Mapping[str, float]) -> None:
        aggregates = [row for row in ledger.read_verdict_counts(run_id) if row.rule == rule and row.status != "failed"]
        decisions = ledger.search_decisions({"run": run_id, "rule": rule}, limit=_MAX_REPLAYED_DECISIONS).decisions
        if not aggregates or not decisions:
            raise NotInLedger(f'The latest records of this run contain no answer to the rule "{rule}".')
        self.rule_key = key = _find_rule_key(decisions[0], rule)
        spec, recorded_policy = decisions[0].evidence.rules[key], decisions[0].evidence.policy
        self.recorded_thresholds = get_rule_thresholds(spec, recorded_policy.resolve_scope(key))
        self.thresholds = {name: overrides.get(name, value) for name, value in self.recorded_thresholds.items()}
        policy = recorded_policy.for_rule(key, **cast(Thresholds, self.thresholds)).resolve_scope(key)
        self.verdict_count = sum(row.verdict_count for row in aggregates)
        # An index bucket is equivalent to its answers only for one question, one model and two-decimal thresholds.
        if (
            self.verdict_count > len(decisions)
            and all(
                decision.evidence.rules[key] == spec and decision.evidence.escalates_to is None
                for decision in decisions
            )
            and all(row.bucket != NO_BUCKET for row in aggregates)
            and all(compute_bucket(value) % 2 == 0 for value in self.thresholds.values())
        ):
            self.result, self.histograms = _replay_aggregates(cast(QuestionSpec, spec), aggregates, policy)
        else:
            self.result, self.histograms = _replay_decisions(key, decisions, cast(Thresholds, self.thresholds))


type _ReplayResult = tuple[WhatIfResult, list[Histogram]]


def _replay_decisions(key: str, decisions: Sequence[Recorded], thresholds: Thresholds) -> _ReplayResult:
    evidence_records = [decision.evidence for decision in decisions if decision.error is None]
    policies = {
        policy: policy.for_rule(key, **thresholds) for policy in {evidence.policy for evidence in evidence_records}
    }
    evaluations = [evaluate_evidence(evidence, policies[evidence.policy])[key] for evidence in evidence_records]
    histograms = build_histograms((leaf, 1) for evaluation in evaluations for leaf in evaluation.iter_active_leaves())
    return simulate_policy(decisions, None, thresholds, key, DEFAULT_MAX_EXAMPLES), histograms


def _replay_aggregates(spec: QuestionSpec, aggregates: Sequence[VerdictCount], policy: Policy) -> _ReplayResult:
    evaluations = {
        bucket: evaluate_spec(spec, lambda index: None, {spec.question.key: _build_bucket_answer(spec, bucket)}, policy)
        for bucket in {row.bucket for row in aggregates}
    }
    transition_counts: Counter[tuple[str, str, str]] = Counter()
    for row in aggregates:
        verdict = to_verdict(evaluations[row.bucket])
        # The index does not store the top option of an uncertain choice or score, so those compare by status.
        recorded_value, replayed_value = (
            (row.value, str(verdict)) if spec.question.type == "noul" else (row.status, verdict.status)
        )
        if recorded_value != replayed_value:
            transition_counts[row.rule, row.value, replayed_value] += row.verdict_count
    transitions = tuple(Transition(*transition, count) for transition, count in transition_counts.most_common())
    result = WhatIfResult(sum(row.verdict_count for row in aggregates), transition_counts.total(), transitions, 0, ())
    return result, build_histograms((evaluations[row.bucket], row.verdict_count) for row in aggregates)


def _build_bucket_answer(spec: QuestionSpec, bucket: int) -> Answer:
    """Build an answer whose probability or confidence is in `bucket`."""
    value = bucket / 200
    if spec.question.type == "noul":
        return NoulAnswer(value)
    top_probability, other_probability = (1 + value) / 2, (1 - value) / 2
    if spec.question.type == "choice":
        return ChoiceAnswer("top", {"top": top_probability, "other": other_probability}, value)
    return ScoreAnswer(other_probability, (top_probability, other_probability), value)


class ReviewOption(NamedTuple):
    """One answer button of the review form."""

    label: Label
    text: str
    description: str | None
    shortcut_key: str | None


class ReviewRow:
    """A decision to review. It omits the model's answer, which would bias the reviewer."""

    def __init__(self, ledger: Ledger, decision_id: str, rule: str) -> None:
        decision, reviews = ledger.read_reviewed_decision(decision_id)
        key = _find_rule_key(decision, rule)
        code_records = [record for record in decision.evidence.judgments if isinstance(record, CodeRecord)]
        self.decision_id = decision_id
        self.spec = decision.evidence.rules[key]
        # A highlighted sentence implies a decided answer, so it is omitted until the review is saved.
        trees = [build_rule_trees(decision.evidence)[key]] if key in reviews else []
        self.fields = highlight_fields(decision.state, trees)
        self.predicate_results = {record.position: record.truth for record in code_records if record.rule == key}
        self.options = _build_review_options(self.spec)
        self.saved_label = reviews[key].label if key in reviews else None


class ReviewComparison:
    """A saved review, with the model's answer to the same rule."""

    def __init__(self, ledger: Ledger, decision_id: str, rule: str) -> None:
        decision, reviews = ledger.read_reviewed_decision(decision_id)
        key = _find_rule_key(decision, rule)
        self.review = reviews[key]
        self.tree = build_rule_trees(decision.evidence)[key]
        self.excerpt = build_sentence_excerpt(decision.state, self.tree)


def show_review_queue(context: PageContext) -> Page:
    ledger = context.ledger
    if (run_id := context.get_text("run") or ledger.find_latest_reviewable_run()) is None:
        return Page("no_reviewable_run")
    run = ledger.read_run_summary(run_id)
    rule = context.get_text("rule") or min(run.statuses)
    if rule not in run.statuses:
        raise NotInLedger(f'This run has no rule "{rule}". It has: {", ".join(run.statuses)}.')
    queue = ledger.build_review_queue(run, rule, context.get_number("part", int))
    requested_id, answered_id = context.get_text("decision_id"), context.get_text("answered")
    current_id = requested_id if requested_id in queue.decision_ids else queue.get_next_id(answered_id)
    comparison_id = current_id if current_id in queue.reviewed_ids else answered_id
    row = ReviewRow(ledger, current_id, rule) if current_id else None
    comparison = ReviewComparison(ledger, comparison_id, rule) if comparison_id in queue.reviewed_ids else None
    previous_id = answered_id if comparison and comparison_id != current_id else queue.get_previous_id(current_id)
    return Page("review", run=run, rule=rule, queue=queue, row=row, comparison=comparison, previous_id=previous_id)


def submit_review(context: PageContext) -> Page | Response:
    # `answer` is an index into the labels, because a form would normalize the line endings of an option's text.
    rule, label_index = context.get_text("rule") or "", context.get_number("answer", int)
    decision = context.ledger.read_reviewed_decision(context.get_text("decision_id") or "").decision
    key = _find_rule_key(decision, rule)
    labels = get_valid_labels(decision.evidence.rules[key])
    if label_index is None or not 0 <= label_index < len(labels):
        raise InputError(f"answer must be an integer from 0 to {len(labels) - 1}; got {label_index}.")
    is_audit = decision.verdicts[key].status == "decided"
    try:
        context.ledger.add_reviews([ReviewRequest(decision.decision_id, key, labels[label_index], is_audit)])
    except StorageError as error:
        return _build_error_page("Your answer was not saved", f"Reviews require a writable ledger. {error}", 503)
    query = {"run": decision.run, "rule": rule, "part": context.get_text("part"), "answered": decision.decision_id}
    return RedirectResponse(build_url(context.root_path, "review", **query), 303)


def _build_review_options(spec: RuleSpec) -> list[ReviewOption]:
    """Return the options in declaration order, which is independent of the model's answer."""
    labels = get_valid_labels(spec)
    if labels == (True, False):
        return [ReviewOption(True, "Yes", None, "y"), ReviewOption(False, "No", None, "n")]
    question = spec.question if isinstance(spec, QuestionSpec) else None
    descriptions = question.criteria if isinstance(question, ChoiceQuestion) else {}
    shortcuts = dict(zip(labels, _SHORTCUT_KEYS, strict=False)) if len(labels) <= len(_SHORTCUT_KEYS) else {}
    return [ReviewOption(label, str(label), descriptions.get(str(label)), shortcuts.get(label)) for label in labels]


class BackgroundJobs:
    """Runs jobs that read entire runs, while their page reloads.

    A result is returned once, and expires if it is not retrieved, so that it describes the current ledger.
    """

    def __init__(self, open_ledger: Callable[[], Ledger]) -> None:
        self._open_ledger, self._condition = open_ledger, Condition()
        self._running_keys: set[Hashable] = set()
        self._results: TTLCache[Hashable, Future[Any]] = TTLCache(_MAX_STORED_RESULTS, _RESULT_TTL_SECONDS)

    def poll_result[T](self, key: Hashable, job: Callable[[Ledger], T]) -> T | None:
        """Start `job` unless one exists for `key`. Return its result, or `None` if it is still running."""
        with self._condition:
            if key not in self._running_keys and key not in self._results:
                self._running_keys.add(key)
                # A job cannot be interrupted, and the interpreter joins a `ThreadPoolExecutor`'s threads at exit.
                # With an executor, Ctrl-C would wait minutes for the verification of a large ledger.
                Thread(target=self._run_job, args=[key, job], daemon=True).start()
            self._condition.wait_for(lambda: key not in self._running_keys, _POLL_TIMEOUT_SECONDS)
            future: Future[T] | None = self._results.pop(key, None)
        return future.result() if future else None

    def _run_job(self, key: Hashable, job: Callable[[Ledger], object]) -> None:
        future: Future[object] = Future()
        try:
            with self._open_ledger() as ledger:
                result = job(ledger)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        with self._condition:
            self._results[key] = future
            self._running_keys.remove(key)
            self._condition.notify_all()
