"""Run the embedded model's stages on labelled examples. Logits are cached on disk, so a repeat needs no inference."""

import json
import sqlite3
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from adjudge import ModelError, Reply, Request
from adjudge.core.questions import Answer
from adjudge.models.local.artifacts import ModelSource, get_home_directory, install_nli_model, read_fingerprint
from adjudge.models.local.calibration import QuestionLogits
from adjudge.models.local.guards import RequestPlan, answer_plans, plan_request
from adjudge.models.local.inference import EntailmentScore, ModelPool, NliModel, NliPair, RowPredicate
from adjudge.models.local.pipeline import score_requests
from adjudge.models.local.scoring import QuestionScorer, Steps
from adjudge.models.local.stages import StageRouter, Stages
from benchmarks.suite import Example, Label, Tasks

type TaskLogits = dict[str, list[LabelledLogits]]


class LabelledLogits(NamedTuple):
    logits: QuestionLogits
    label: Label


def compute_logits(tasks: Tasks, stages: Stages) -> TaskLogits:
    """Return the logits of `stages` on each filtered state, whatever its language, except where a guard applies."""

    def compute_unguarded_logits(scorer: QuestionScorer) -> Steps[QuestionLogits | None]:
        return None if scorer.find_guard() else (yield from scorer.compute_logits())

    task_logits = {}
    for name, examples in tasks.items():
        requests = [_plan_example(example).subrequests[0] for example in examples]
        results = score_requests(requests, StageRouter(stages, fallback=stages), _MODELS, compute_unguarded_logits)
        task_logits[name] = [
            LabelledLogits(logits, example.label)
            for example, result in zip(examples, results, strict=True)
            if (logits := result.values["q"])
        ]
    return task_logits


def compute_answers(examples: Sequence[Example], router: StageRouter) -> list[Answer]:
    """Answer as `LocalModel` does, with its filters and guards."""

    def answer_requests(requests: Sequence[Request]) -> list[Reply | ModelError]:
        results = score_requests(requests, router, _MODELS, QuestionScorer.compute_answer)
        return [result.error or Reply(None, result.values) for result in results]

    answers = []
    for reply in answer_plans(list(map(_plan_example, examples)), answer_requests):
        if isinstance(reply, ModelError):
            raise reply
        answers.append(reply.answers["q"])
    return answers


def _plan_example(example: Example) -> RequestPlan:
    return plan_request(Request(example.state, {"q": example.question}))


class _CachingNliModel(NliModel):
    """Stores the score of each premise and hypothesis pair in SQLite."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source, "int8", "cpu")
        directory = install_nli_model(source, "int8")
        self._database = sqlite3.connect(get_home_directory() / f"benchmark-logits-{read_fingerprint(directory)}.db")
        self._database.execute("create table if not exists logits (pair text primary key, logit, tokens)")

    def score_pairs(
        self, pairs: Sequence[NliPair], is_needed: RowPredicate | None = None
    ) -> list[EntailmentScore | None]:
        uncached_pairs = [pair for pair in dict.fromkeys(pairs) if self._get_cached_score(pair) is None]
        scores = zip(uncached_pairs, super().score_pairs(uncached_pairs), strict=True)
        with self._database:
            rows = [(json.dumps(pair), score.logit, score.token_count) for pair, score in scores if score]
            self._database.executemany("insert or replace into logits values (?, ?, ?)", rows)
        return [self._get_cached_score(pair) for pair in pairs]

    def _get_cached_score(self, pair: NliPair) -> EntailmentScore | None:
        row = self._database.execute("select logit, tokens from logits where pair = ?", [json.dumps(pair)]).fetchone()
        return EntailmentScore(*row) if row else None


class _CachingModelPool(ModelPool):
    def load_nli_model(self, source: ModelSource) -> NliModel:
        return _load_caching_model(source)


@cache
def _load_caching_model(source: ModelSource) -> NliModel:
    return _CachingNliModel(source)


_MODELS = _CachingModelPool("int8", "cpu")
