"""Run one task over one or many subjects, from predicates to the ledger commit."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from frozendict import frozendict
from uuid_utils import uuid7  # uuid.uuid7 is ten times slower, and this runs once per subject.

from adjudge.core.errors import (
    AdjudgeError,
    BlankSubject,
    InputError,
    ModelError,
    ModelUnavailable,
    RuleError,
    StorageError,
)
from adjudge.core.evidence import Evidence, Recorded, RequestRecord, Verdict, get_current_timestamp
from adjudge.core.fingerprints import compute_fingerprint
from adjudge.core.identity import EMPTY_IDENTITY, Identity, InputRow, identify_anonymous_subject
from adjudge.core.questions import RuleSpec
from adjudge.core.serialization import State
from adjudge.core.state import SerializedState, serialize_subject
from adjudge.ledger.chain import UnrecordableDecisionError, append_decisions, build_decision_record
from adjudge.ledger.ledger import Ledger
from adjudge.models.validation import format_refusal_message
from adjudge.rules.evaluation import to_verdicts
from adjudge.rules.judgments import Judgments, Outcome, QuestionRefused
from adjudge.rules.ruleset import (
    SubjectEvaluation,
    SubjectEvaluator,
    validate_certified_state,
)
from adjudge.runtime.capture import CallOrigin, OutputPath, get_active_buffers, iter_outputs, publish_records
from adjudge.runtime.certificates import validate_certified_escalation, validate_certified_models
from adjudge.runtime.dispatch import AnswerResolver, Dispatcher, ResolveFunction, RunContext
from adjudge.runtime.scheduling import BatchQueue, Steps, wait_for_future
from adjudge.runtime.task import Task

if TYPE_CHECKING:
    from adjudge.runtime.tracing import RunTracer

MAX_ACTIVE_EVALUATIONS = 512
MAX_ACTIVE_BYTES = 32 * 2**20
_COMMIT_BATCH_SIZE = 1000
_MAX_ERROR_LENGTH = 2000
_FAILED_VERDICT = Verdict("failed")


@dataclass
class WriteCheck:
    """Checks that a ledger or cache accepts writes, so that no billed answer is discarded.

    Attributes:
        probe: Attempts a write that changes no data, and raises `StorageError` if it fails.
        checked_process_id: The process in which `probe` has succeeded, or `None`.
    """

    probe: Callable[[], object]
    checked_process_id: int | None = None

    def run_probe(self) -> None:
        """Call the probe, unless it has already succeeded in this process. A failure is not cached."""
        if self.checked_process_id != os.getpid():
            self.probe()
            self.checked_process_id = os.getpid()


class Pipeline:
    """The worker queues of one engine in one process: write checks, model calls and ledger commits.

    Attributes:
        dispatchers: The primary model's dispatcher, followed by the escalation model's if there is one.
        models: The model of each dispatcher.
        run_id: The id of the run that the engine's single calls share.
    """

    def __init__(
        self,
        dispatchers: Sequence[Dispatcher],
        write_checks: Sequence[WriteCheck],
        ledger: Ledger | None,
        tags: Mapping[str, str],
        cache_location: str | None,
    ) -> None:
        self.dispatchers, self._write_checks = dispatchers, write_checks
        self.models = [dispatcher.model for dispatcher in dispatchers]
        self.ledger, self.tags, self.cache_location = ledger, tags, cache_location
        self.run_id = str(uuid7())
        self._check_queue = BatchQueue(partial(_run_probes, write_checks), batch_size=sys.maxsize)
        self.commit_queue = BatchQueue(partial(_append_to_ledger, ledger), batch_size=_COMMIT_BATCH_SIZE)
        if ledger is not None:
            ledger.database.enable_creation()

    def check_storage(self) -> Steps[None]:
        """Run any outstanding write check on a worker thread, once for all concurrent callers."""
        if any(check.checked_process_id != os.getpid() for check in self._write_checks):
            yield from wait_for_future(self._check_queue.submit_job(None))

    def reset_write_checks(self) -> None:
        """Require the write checks again before the next request."""
        for check in self._write_checks:
            check.checked_process_id = None

    def wait_until_idle(self) -> None:
        self._check_queue.wait_until_idle()
        for dispatcher in self.dispatchers:
            dispatcher.wait_until_idle()
        self.commit_queue.wait_until_idle()


def _run_probes(checks: Sequence[WriteCheck], _: Sequence[None]) -> None:
    for check in checks:
        check.run_probe()


def _append_to_ledger(ledger: Ledger | None, decisions: Sequence[Recorded]) -> dict[str, Exception]:
    """Commit the serializable decisions in one transaction, and return the errors of the others by decision id."""
    assert ledger is not None
    # Serializing on this thread lets the next batch accumulate. In the caller's thread, batches have only a few
    # decisions each, and the additional commits double the CPU time per subject.
    records, errors = [], dict[str, Exception]()
    for decision in decisions:
        try:
            records.append(build_decision_record(decision))
        except UnrecordableDecisionError as error:
            errors[decision.decision_id] = error
    append_decisions(ledger.database, records)
    return errors


@dataclass(slots=True, eq=False)
class _Evaluation[S]:
    """The progress of one subject. Each reply extends `requests`, so a failure is recorded with its cost."""

    subject: S
    decision_id: str
    identity: Identity = EMPTY_IDENTITY
    serialized_state: SerializedState | None = None
    requests: tuple[RequestRecord, ...] = ()
    origin: CallOrigin | None = None
    steps: Steps[Outcome[S]] = field(init=False)
    result: Outcome[S] | Exception | None = None

    @property
    def byte_count(self) -> int:
        return self.serialized_state.byte_count if self.serialized_state else 0


class _EvaluationWindow[S]:
    """Interleaves a bounded number of evaluations in the caller's thread, and yields their outcomes in order."""

    def __init__(self, source: Iterator[_Evaluation[S]]) -> None:
        self._source: Iterator[_Evaluation[S]] | None = source
        self._source_error: Exception | None = None
        self.evaluations: deque[_Evaluation[S]] = deque()
        self._ready_evaluations: deque[_Evaluation[S]] = deque()
        self._waiters: list[Future[None]] = []
        self._byte_count = 0

    def iter_outcomes(self) -> Generator[Outcome[S] | Future[None]]:
        """Yield each outcome, or a future to wait on. An exception is raised after the outcomes that precede it."""
        evaluations, ready_evaluations = self.evaluations, self._ready_evaluations
        while evaluations or self._source:
            while ready_evaluations:
                self._advance_evaluation(ready_evaluations.popleft())
            if evaluations and (result := evaluations[0].result) is not None and not self._is_draining(result):
                self._byte_count -= evaluations.popleft().byte_count
                if isinstance(result, Exception):
                    raise result
                yield result
            elif self._source and len(evaluations) < MAX_ACTIVE_EVALUATIONS and self._byte_count < MAX_ACTIVE_BYTES:
                self._start_evaluation(self._source)
            else:
                self._waiters[:] = [waiter := Future[None]()]
                if not ready_evaluations:
                    yield waiter
        if self._source_error is not None:
            raise self._source_error

    def _is_draining(self, result: object) -> bool:
        # Requests that are in flight when a run must stop are billed, so the run waits for their answers.
        return isinstance(result, ModelUnavailable) and any(
            evaluation.result is None for evaluation in self.evaluations
        )

    def _start_evaluation(self, source: Iterator[_Evaluation[S]]) -> None:
        try:
            evaluation = next(source)
        except Exception as error:
            self._source, self._source_error = None, None if isinstance(error, StopIteration) else error
            return
        self.evaluations.append(evaluation)
        # An evaluation serializes its subject before it first waits.
        self._advance_evaluation(evaluation)
        self._byte_count += evaluation.byte_count

    def _advance_evaluation(self, evaluation: _Evaluation[S]) -> None:
        try:
            future = cast("Future[Any]", next(evaluation.steps))
            future.add_done_callback(partial(self._mark_evaluation_ready, evaluation))
        except StopIteration as stop:
            evaluation.result = stop.value
        except Exception as error:
            evaluation.result, self._source = error, None

    def _mark_evaluation_ready(self, evaluation: _Evaluation[S], _: object) -> None:
        """Queue `evaluation` for its next step and wake the caller. Any thread may call this."""
        self._ready_evaluations.append(evaluation)
        if self._waiters:
            with suppress(IndexError):
                self._waiters.pop().set_result(None)


class Run:
    """One call of `judge_subject` or `judge_subjects`. Closing the generator cancels the remaining work.

    `run_id` is `None` for a single call, whose decision is recorded under `pipeline.run_id`.
    """

    def __init__(self, pipeline: Pipeline, task: Task, run_id: str | None) -> None:
        self._pipeline, self._task, self._is_batch = pipeline, task, run_id is not None
        self._run_id, self._run_context, self._tracer = run_id or pipeline.run_id, RunContext(), _create_tracer()
        self._tags = pipeline.tags if task.purpose is None else frozendict({**pipeline.tags, "purpose": task.purpose})
        self._resolvers = [self._create_resolver(dispatcher) for dispatcher in pipeline.dispatchers]
        self._escalation_model_name = pipeline.dispatchers[1].model.full_name if pipeline.dispatchers[1:] else None

    def judge_subject(self, subject: object) -> Steps[Judgments]:
        try:
            outcome = yield from self._create_evaluation(subject).steps
        except BaseException:
            self._cancel_requests()
            raise
        return outcome.judgments

    def judge_subjects[S](self, subjects: Iterable[S]) -> Generator[Outcome[S] | Future[None]]:
        """Yield each subject's outcome in order, and a future whenever the run must wait."""
        yield from cast("Generator[Future[None]]", self._pipeline.check_storage())
        window = _EvaluationWindow(map(self._create_evaluation, subjects))
        try:
            yield from window.iter_outcomes()
        except ModelUnavailable as error:
            error.result = [item.result for item in window.evaluations if isinstance(item.result, Outcome)]
            raise
        finally:
            self._cancel_requests()
            for evaluation in window.evaluations:
                evaluation.steps.close()

    def record_failure[S](self, subject: S, identity: Identity, error: Exception) -> Steps[Outcome[S]]:
        """Record `error` as the failure of a subject that is not evaluated, and return its outcome."""
        return self._fail_subject(_Evaluation(subject, str(uuid7()), identity), error, is_isolated=True)

    def _create_resolver(self, dispatcher: Dispatcher) -> ResolveFunction:
        resolver = AnswerResolver(dispatcher, self._run_context, should_reuse_version=not self._is_batch)
        if self._tracer is None:
            return resolver.resolve_answers
        is_escalation = dispatcher is not self._pipeline.dispatchers[0]
        return self._tracer.trace_requests(resolver.resolve_answers, dispatcher.model, is_escalation=is_escalation)

    def _cancel_requests(self) -> None:
        for dispatcher in self._pipeline.dispatchers:
            dispatcher.cancel_run(self._run_context)

    def _create_evaluation[S](self, subject: S) -> _Evaluation[S]:
        evaluation = _Evaluation(subject, str(uuid7()))
        steps = self._evaluate_subject(evaluation)
        evaluation.steps = self._tracer.trace_evaluation(evaluation.decision_id, steps) if self._tracer else steps
        return evaluation

    def _evaluate_subject[S](self, evaluation: _Evaluation[S]) -> Steps[Outcome[S]]:
        capture_buffers = get_active_buffers() if self._task.is_captured else ()
        try:
            evaluator, projected_subject = self._run_user_code(evaluation)
        except Exception as error:
            return (yield from self._fail_subject(evaluation, error, is_isolated=self._task.should_isolate_code_errors))
        try:
            if evaluator.questions:
                result = yield from self._query_models(evaluation, evaluator, projected_subject, bool(capture_buffers))
            else:
                result = evaluator.evaluate_rules(evaluation.decision_id, ())
            judgments, refused_rules, _ = result
            if not judgments.evaluations:
                raise _build_refusal_error(refused_rules, None)
        except Exception as error:
            is_isolated = isinstance(error, InputError | ModelError) and not isinstance(error, ModelUnavailable)
            if is_isolated:  # The traceback shows no user code, and would retain the run's frames.
                error.__traceback__ = None
            return (yield from self._fail_subject(evaluation, error, is_isolated=is_isolated))
        # A ledger record contains either verdicts or a failure, so refused rules have a separate decision.
        refusal_error = _build_refusal_error(refused_rules, judgments) if refused_rules else None
        outcome_id, identity = str(uuid7()) if refusal_error else evaluation.decision_id, None
        if self._pipeline.ledger is not None:
            identity, verdicts = evaluation.identity, to_verdicts(judgments.evaluations)
            decisions = [self._build_decision(evaluation.decision_id, identity, verdicts, judgments.evidence)]
            if refusal_error:
                # It has no requests: the answered rules' decision needs them, and their cost counts once.
                # It is recorded first, so that a subject's latest decision is the one with the evidence.
                specs = frozendict({key: self._task.rules.specs[key] for key in refused_rules})
                decisions.insert(0, self._build_failure(outcome_id, evaluation, specs, (), refusal_error))
            yield from self._commit_decisions(decisions)
        if evaluation.origin is not None:
            paths = {key: [OutputPath(key, (key,))] for key in judgments.evaluations}
            outputs = iter_outputs(judgments, paths, evaluation.origin, self._pipeline.dispatchers[0].model.full_name)
            publish_records(capture_buffers, [output.info for output in outputs if output.is_cache_miss])
        return Outcome(evaluation.subject, outcome_id, refusal_error or judgments, evaluation.requests, identity)

    def _run_user_code(self, evaluation: _Evaluation[Any]) -> tuple[SubjectEvaluator, object]:
        """Run the identity resolver and the predicates, and then the projection if any question remains."""
        task, subject = self._task, evaluation.subject
        if self._pipeline.ledger is not None:
            try:
                evaluation.identity = (task.identity_resolver or identify_anonymous_subject)(subject)
            except Exception:
                # The recorded error may quote the subject, so erasure needs the failure's input row too.
                evaluation.identity = identify_anonymous_subject(subject)
                raise
        evaluator = SubjectEvaluator(task.rules, subject, task.policy, self._escalation_model_name)
        return evaluator, task.project_subject(subject) if evaluator.questions else None

    def _query_models(
        self, evaluation: _Evaluation[Any], evaluator: SubjectEvaluator, projected_subject: object, is_captured: bool
    ) -> Steps[SubjectEvaluation]:
        """Send the evaluator's questions to the primary model, and the uncertain ones to the escalation model."""
        task, questions = self._task, evaluator.questions
        state = evaluation.serialized_state = serialize_subject(projected_subject)
        if task.policy.certificates:
            validate_certified_escalation(task.policy, self._pipeline.models)
            validate_certified_state(task.policy, state.state, self._escalation_model_name)
        if is_captured:
            inputs = frozendict(subject=compute_fingerprint(projected_subject))
            evaluation.origin = CallOrigin(task.rules.description, inputs)
        if not self._is_batch:  # A batch checks once, before its first subject.
            yield from self._pipeline.check_storage()
        for stage_index, resolve_answers in enumerate(self._resolvers):
            records, error = yield from resolve_answers(state, questions, evaluation.decision_id)
            evaluation.requests += tuple(
                [replace(record, escalated=True) for record in records] if stage_index else records
            )
            if error is not None:
                raise error
            result = evaluator.evaluate_rules(evaluation.decision_id, evaluation.requests)
            if not (questions := result.uncertain_questions):
                break
        if task.policy.certificates:
            validate_certified_models(result.judgments.evidence, self._pipeline.models)
        return result

    def _fail_subject[S](self, evaluation: _Evaluation[S], error: Exception, *, is_isolated: bool) -> Steps[Outcome[S]]:
        """Record a failure. Return it as an outcome if it is isolated to its subject, and otherwise raise it."""
        if isinstance(error, MemoryError):
            raise error
        if isinstance(error, StorageError):
            self._pipeline.reset_write_checks()
        # When a batch stops, its waiting subjects have not failed: they were never sent.
        is_fatal = isinstance(error, StorageError | RuleError) or (
            self._is_batch and isinstance(error, ModelUnavailable)
        )
        decision_id, requests = evaluation.decision_id, evaluation.requests
        is_recordable = self._pipeline.ledger is not None and not isinstance(error, BlankSubject)
        if is_recordable and not is_fatal:
            failure = self._build_failure(decision_id, evaluation, self._task.rules.specs, requests, error)
            yield from self._commit_decisions([failure])
        if not is_isolated:
            raise error
        return Outcome(evaluation.subject, decision_id, error, requests, evaluation.identity if is_recordable else None)

    def _build_failure(
        self,
        decision_id: str,
        evaluation: _Evaluation[Any],
        specs: Mapping[str, RuleSpec],
        requests: tuple[RequestRecord, ...],
        error: Exception,
    ) -> Recorded:
        message = str(error) if isinstance(error, AdjudgeError) else f"{type(error).__name__}: {error}"
        message = message[:_MAX_ERROR_LENGTH].encode(errors="backslashreplace").decode()
        verdicts = frozendict.fromkeys(specs, _FAILED_VERDICT)
        evidence = Evidence(requests, specs, (), self._task.policy, self._escalation_model_name)
        state = evaluation.serialized_state and evaluation.serialized_state.state
        return self._build_decision(decision_id, evaluation.identity, verdicts, evidence, message, state)

    def _build_decision(
        self,
        decision_id: str,
        identity: Identity,
        verdicts: Mapping[str, Verdict],
        evidence: Evidence,
        error: str | None = None,
        state: State = None,
    ) -> Recorded:
        assert self._pipeline.ledger is not None
        subject_id, owner, row = identity
        if isinstance(row, InputRow):
            row = self._pipeline.ledger.database.get_row_hasher().hash_row(row)
        timestamp, tags, cache = get_current_timestamp(), self._tags, self._pipeline.cache_location
        return Recorded(
            decision_id,
            timestamp,
            self._run_id,
            verdicts,
            evidence,
            subject_id,
            owner,
            tags,
            error,
            state,
            cache,
            row=row,
        )

    def _commit_decisions(self, decisions: list[Recorded]) -> Steps[None]:
        commits = [(decision.decision_id, self._pipeline.commit_queue.submit_job(decision)) for decision in decisions]
        for decision_id, commit_future in commits:
            yield commit_future
            try:
                errors = commit_future.result()
            except StorageError:
                self._pipeline.reset_write_checks()
                raise
            if decision_id in errors:
                raise errors[decision_id]


def _build_refusal_error(refused_rules: Mapping[str, tuple[str, ...]], judgments: Judgments | None) -> QuestionRefused:
    question_ids = dict.fromkeys(question_id for ids in refused_rules.values() for question_id in ids)
    return QuestionRefused(format_refusal_message(question_ids), tuple(refused_rules), judgments)


def _create_tracer() -> RunTracer | None:
    # A program that has not imported OpenTelemetry has not configured it, so the slow import is skipped.
    if "opentelemetry.trace" not in sys.modules:
        return None
    from adjudge.runtime.tracing import RunTracer, has_provider

    return RunTracer() if has_provider() else None
