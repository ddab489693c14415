"""The engine that runs the tasks of every front end."""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args
from uuid import uuid7
from weakref import WeakSet

from frozendict import frozendict

from adjudge.core.errors import InputError, RuleError
from adjudge.core.formatting import format_option
from adjudge.core.identity import Identity, serialize_id
from adjudge.core.policy import Policy
from adjudge.ledger.ledger import Ledger
from adjudge.models.base import BaseModel, Device, Model
from adjudge.models.registry import get_default_model_name, resolve_model
from adjudge.rules.builders import ConditionLike, Rule, as_rule, validate_text
from adjudge.rules.judgments import Judgments, Outcome
from adjudge.rules.ruleset import RuleSet, bind_certificates, validate_certified_code
from adjudge.runtime.cache_preview import open_cache_preview
from adjudge.runtime.dispatch import Budget, Dispatcher
from adjudge.runtime.plan import Plan, plan_requests
from adjudge.runtime.run import Pipeline, Run, WriteCheck
from adjudge.runtime.scheduling import Steps, run_blocking
from adjudge.runtime.task import Task, check_rule_names
from adjudge.storage.cache import Cache, MemoryCache
from adjudge.storage.forks import ProcessLocal

type CacheSetting = bool | str | os.PathLike[str] | None
type LedgerSetting = str | os.PathLike[str] | Ledger | None
type ModelWrapper = Callable[[BaseModel, bool], BaseModel]
"""Returns the substitute for a model, from the model and whether it is the escalation model."""

_model_wrappers: list[ModelWrapper | None] = [None]


@contextmanager
def override_models(wrapper: ModelWrapper | None) -> Iterator[None]:
    """Make every engine, on any thread, use the models that `wrapper` returns. `None` suspends an override."""
    _model_wrappers.append(wrapper)
    try:
        yield
    finally:
        _model_wrappers.pop()


class Engine:
    """A model, policy, cache, budget and ledger, shared by any number of threads, tasks and forked children.

    The parameters are those of `Judge`, which documents them.

    Attributes:
        settings: The keywords that, with `model`, create an equivalent engine in another process.
    """

    def __init__(
        self,
        model: str | Model | None = None,
        *,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        max_cost: float | None = None,
        ledger: LedgerSetting = None,
        tags: Mapping[str, object] | None = None,
        escalate_to: str | Model | None = None,
        device: Device | None = None,
    ) -> None:
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise InputError(f"{format_option('concurrency')} must be a positive integer; got {concurrency!r}.")
        self._resolve_model = partial(resolve_model, timeout=timeout, concurrency=concurrency)
        self.model = self._resolve_model(model)
        self.escalation_model = None if escalate_to is None else self._resolve_model(escalate_to)
        if device is not None:
            self._move_to_device(device)
        self.ledger = ledger if ledger is None or isinstance(ledger, Ledger) else Ledger(ledger)
        self._ledger_checks = [WriteCheck(partial(self.ledger.record, ()))] if self.ledger else []
        self._tags = _validate_tags(tags)
        self.policy = validate_policy(policy) or Policy()
        self.budget = Budget(max_cost)
        self._cache, self._concurrency, self._device = _create_cache(cache), concurrency, device
        self.settings: dict[str, Any] = {
            "policy": self.policy,
            "cache": cache if isinstance(cache, bool | None) else Path(cache).expanduser().absolute(),
            "concurrency": concurrency,
            "max_cost": max_cost,
            "ledger": ledger,
            "tags": self._tags,
            "escalate_to": self.escalation_model,
        }
        # A forked child has none of its parent's threads, so it needs separate pipelines.
        self._pipelines = ProcessLocal[dict[ModelWrapper | None, Pipeline]](dict)
        self._variants: WeakSet[Engine] = WeakSet()
        self._models_by_name = {model or get_default_model_name(): self.model} if isinstance(model, str | None) else {}

    @property
    def models(self) -> list[BaseModel]:
        """The primary model and any escalation model, or their substitutes under `override_models`."""
        models = [self.model, *filter(None, [self.escalation_model])]
        wrapper = _model_wrappers[-1]
        return [wrapper(model, stage_index > 0) for stage_index, model in enumerate(models)] if wrapper else models

    def create_variant(self, model: str | Model | None, cache: CacheSetting) -> Engine:
        """Return this engine with another `model` or `cache`. Variants that name the same model load it once."""
        if model is None and cache is None:
            return self
        variant = copy.copy(self)
        variant._pipelines, variant._variants = ProcessLocal(dict), WeakSet()
        self._variants.add(variant)
        if model is not None:
            variant.model = self._resolve_model(model)
            variant.model = (variant.model.to_device(self._device) if self._device else None) or variant.model
        if isinstance(model, str):
            variant.model = self._models_by_name.setdefault(model, variant.model)
        if cache is not None:
            variant._cache = _create_cache(cache)
        return variant

    @staticmethod
    def create_task(
        rules: RuleSet | Mapping[str, Rule[Any] | ConditionLike],
        policy: Policy,
        *,
        projection: Callable[[Any], object] | None = None,
        identity_resolver: Callable[[Any], Identity] | None = None,
        purpose: str | None = None,
        should_isolate_code_errors: bool = False,
        is_captured: bool = True,
        is_replay: bool = False,
    ) -> Task:
        """Validate `rules` against `policy`, and return a task that any engine can run.

        Args:
            rules: A rule set, or rules by key. A sentence or a predicate is converted to a condition.
            policy: The thresholds, with any certificates.
            projection: Converts a subject to the model's input.
            identity_resolver: Returns the identity under which the ledger records a subject.
            purpose: The `purpose` tag of decisions that are made for grading or training.
            should_isolate_code_errors: Whether an exception from user code fails only its subject.
            is_captured: Whether `capture_decisions` collects each rule as an output.
            is_replay: Whether the projection and predicates return recorded results, and run no user code.

        Returns:
            The task, with the policy's certificates bound to the keys of `rules`.

        Raises:
            RuleError: `rules` is empty or invalid, or does not match a certificate.
        """
        if not isinstance(rules, RuleSet):
            rules = RuleSet({key: as_rule(rule) for key, rule in rules.items()})
        if policy.certificates:
            policy = bind_certificates(policy, rules.specs)
            if not is_replay:
                validate_certified_code(policy, rules.rules, projection)
        check_rule_names(policy, rules)
        return Task(rules, policy, projection, identity_resolver, purpose, should_isolate_code_errors, is_captured)

    def judge_subject(self, task: Task, subject: object) -> Steps[Judgments]:
        """Return the steps that judge one subject, for `run_blocking` or `run_async`."""
        return Run(self._get_pipeline(), task, None).judge_subject(subject)

    def judge_subjects[S](
        self, task: Task, subjects: Iterable[S], run_id: str | None = None
    ) -> Generator[Outcome[S] | Future[None]]:
        """Return a generator of the subjects' outcomes in order, with futures to wait on, for `ResultStream`."""
        return Run(self._get_pipeline(), task, run_id or str(uuid7())).judge_subjects(subjects)

    def record_failure[S](
        self, task: Task, subject: S, identity: Identity, error: Exception, run_id: str
    ) -> Outcome[S]:
        """Return a failed outcome without running user code or a model, and commit it if there is a ledger."""
        return run_blocking(Run(self._get_pipeline(), task, run_id).record_failure(subject, identity, error))

    def build_plan(
        self, task: Task, subjects: Iterable[object], *, max_stored_requests: int | None = None, is_batch: bool = True
    ) -> Plan:
        """Return the plan for the primary model. It counts all requests, and stores at most `max_stored_requests`."""
        # Creating a pipeline would enable the creation of the ledger, so only an existing one is used.
        pipeline = self._pipelines.get_or_create_value().get(_model_wrappers[-1])
        dispatcher = (pipeline.dispatchers if pipeline else self._create_dispatchers())[0]
        with open_cache_preview(dispatcher, task.rules.questions, should_reuse_version=not is_batch) as cache:
            plan = plan_requests(self.model, task, subjects, max_stored_requests, cache)
        if self.escalation_model is None:
            return plan
        note = f"Uncertain questions are then sent to {self.escalation_model.full_name}, which is not counted here."
        return replace(plan, notes=(*plan.notes, note))

    def open_ledger(self) -> None:
        """Check the ledger now, in the calling thread, instead of before the first request."""
        for check in self._ledger_checks:
            check.run_probe()

    def close(self) -> None:
        """Wait for pending work, then release connections and memory. A later use opens them again."""
        pipeline = self._get_pipeline()
        pipeline.wait_until_idle()
        pipeline.reset_write_checks()
        for resource in (*self._variants, self._cache, self.ledger, *self.models):
            if resource is not None:
                resource.close()

    def _move_to_device(self, device: Device) -> None:
        option_name = format_option("device")
        if device not in get_args(Device):
            raise InputError(f"{option_name} must be cpu or cuda; got {device!r}.")
        model = self.model.to_device(device)
        escalation_model = self.escalation_model and self.escalation_model.to_device(device)
        if not (model or escalation_model):
            raise InputError(f"{option_name} requires a model that runs on this machine; got {self.model.full_name}.")
        self.model, self.escalation_model = model or self.model, escalation_model or self.escalation_model

    def _get_pipeline(self) -> Pipeline:
        pipelines, wrapper = self._pipelines.get_or_create_value(), _model_wrappers[-1]
        return pipelines.get(wrapper) or pipelines.setdefault(wrapper, self._create_pipeline())

    def _create_dispatchers(self) -> list[Dispatcher]:
        # A substitute has no cache: hits would bypass the recording, and replayed answers would be cached.
        return [
            Dispatcher(model, self._cache if model is original_model else None, self.budget, self._concurrency)
            for model, original_model in zip(self.models, (self.model, self.escalation_model), strict=False)
        ]

    def _create_pipeline(self) -> Pipeline:
        dispatchers, checks = self._create_dispatchers(), list(self._ledger_checks)
        if (cache := dispatchers[0].cache) and cache.location:
            # Lookups succeed on a read-only file. No state has an empty digest, so this deletes nothing.
            checks.append(WriteCheck(partial(cache.evict_states, [b""])))
        return Pipeline(dispatchers, checks, self.ledger, self._tags, self._cache.location if self._cache else None)


def validate_policy(policy: Policy | None) -> Policy | None:
    if not isinstance(policy, Policy | None):
        raise RuleError(f"policy must be a Policy; got {type(policy).__name__}. Use Policy.of(yes_above=...).")
    return policy


def _validate_tags(tags: Mapping[str, object] | None) -> Mapping[str, str]:
    if not isinstance(tags, Mapping | None):
        raise InputError(f"tags= must be a mapping of names to strings; got {type(tags).__name__}.")
    items = (tags or {}).items()
    return frozendict({validate_text(name, "A tag's name"): serialize_id(value) or "" for name, value in items})


def _create_cache(setting: CacheSetting) -> Cache | None:
    if isinstance(setting, bool | None):
        return MemoryCache() if setting else None
    if not isinstance(setting, str | os.PathLike):
        raise InputError(f"cache= must be a bool or a file path; got {type(setting).__name__}.")
    from adjudge.storage.disk_cache import DiskCache

    return DiskCache(Path(setting).expanduser())
