"""Run the scorers of many requests together, so that their inputs share batches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from adjudge.core.errors import ModelError, ModelUnavailable
from adjudge.models.base import Request
from adjudge.models.local.claims import build_nli_inputs
from adjudge.models.local.inference import Embedder, ModelPool, NliModel
from adjudge.models.local.scoring import InferenceJob, Premise, QuestionScorer, Steps
from adjudge.models.local.stages import StageRouter

_CANCELLED_MESSAGE = "The request was cancelled before it was answered."


@dataclass(eq=False)
class RequestResult[T]:
    """The value of each question of `request`, or the `error` that ended its scoring."""

    request: Request
    values: dict[str, T] = field(default_factory=dict)
    error: ModelError | None = None
    token_count_by_input: dict[object, int] = field(default_factory=dict)


@dataclass(eq=False)
class _QuestionRun[T]:
    result: RequestResult[T]
    key: str
    steps: Steps[T]
    job: InferenceJob | None = None

    def resume_steps(self, outputs: Any) -> None:
        """Send `outputs`, and set `job` to the next job, or to `None` if the scorer returned or failed."""
        self.job = None
        try:
            self.job = self.steps.send(outputs)
        except StopIteration as stop:
            self.result.values[self.key] = stop.value
        except ModelUnavailable:
            raise
        except ModelError as error:
            # The traceback references the scorer, and through it the model's weights.
            self.result.error = error.with_traceback(None)


def score_requests[T](
    requests: Sequence[Request],
    router: StageRouter,
    models: ModelPool,
    create_steps: Callable[[QuestionScorer], Steps[T]],
) -> list[RequestResult[T]]:
    """Run `create_steps` for every question. A failure or a cancellation affects only its request."""
    results = [RequestResult[T](request) for request in requests]
    runs = [run for result in results for run in _start_runs(result, router, models, create_steps)]
    while runs := [run for run in runs if run.job and not run.result.error]:
        runs_by_model: dict[NliModel | Embedder, list[tuple[_QuestionRun[T], InferenceJob]]] = defaultdict(list)
        for run in runs:
            if run.job:
                runs_by_model[run.job.model].append((run, run.job))
        for model, jobs in runs_by_model.items():
            _run_jobs(model, jobs)
    return results


def _start_runs[T](
    result: RequestResult[T], router: StageRouter, models: ModelPool, create_steps: Callable[[QuestionScorer], Steps[T]]
) -> list[_QuestionRun[T]]:
    runs, request = [], result.request
    shared_premise = None
    for key, question in request.questions.items():
        state, hypotheses = build_nli_inputs(request.state, question)
        if state is request.state:
            premise = shared_premise = shared_premise or Premise(state, router, models)
        else:
            premise = Premise(state, router, models)
        runs.append(_QuestionRun(result, key, create_steps(QuestionScorer(premise, question, hypotheses, models))))
        runs[-1].resume_steps(None)
    return runs


def _run_jobs[T](model: NliModel | Embedder, jobs: Sequence[tuple[_QuestionRun[T], InferenceJob]]) -> None:
    """Score the distinct inputs of each request in one call of `model`, and resume the scorers."""
    rows: list[tuple[RequestResult[T], Any]] = list(
        dict.fromkeys((run.result, item) for run, job in jobs for item in job.inputs)
    )

    def is_needed(index: int) -> bool:
        return not rows[index][0].request.cancellation.is_cancelled

    predict = model.score_pairs if isinstance(model, NliModel) else model.embed_texts
    output_by_row: dict[object, Any] = dict(zip(rows, predict([item for _, item in rows], is_needed), strict=True))
    for run, job in jobs:
        outputs = [output_by_row[run.result, item] for item in job.inputs]
        if run.result.request.cancellation.is_cancelled:
            run.result.error = ModelError(_CANCELLED_MESSAGE)
            continue
        if job.should_count_tokens:
            run.result.token_count_by_input.update(
                zip(job.inputs, (output.token_count for output in outputs), strict=True)
            )
        run.resume_steps(outputs)
