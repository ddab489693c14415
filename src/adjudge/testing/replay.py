"""The pytest plugin that replaces models with recorded answers, and the format of its recording.

A recording contains no timestamp, id or URL, so equal answers serialize to equal bytes.
"""

import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest
from filelock import FileLock
from frozendict import frozendict
from platformdirs import user_cache_path

from adjudge.core.errors import AdjudgeError, InputError, ModelError, RequestTooLarge
from adjudge.core.evidence import sum_costs
from adjudge.core.formatting import escape_text
from adjudge.core.questions import Answer, Question, Usage
from adjudge.core.serialization import State, get_type_adapter, parse_versioned_json
from adjudge.core.state import format_state
from adjudge.models.base import BaseModel, Estimate, Reply, Request
from adjudge.models.validation import check_reply
from adjudge.runtime.engine import override_models
from adjudge.storage.files import write_file_atomically
from adjudge.testing.scripted import ScriptedModel

type _RecordingKey = tuple[str, str, str]

_MAX_REPORTED_FAILURES = 5
# A test's custom models may share a name and answer differently, so a recording could not distinguish them.
_EXCLUDED_PROVIDERS = (BaseModel.provider, ScriptedModel.provider)


@dataclass(frozen=True, slots=True)
class RecordedAnswer:
    """One answer. `model` is the requested name, and `usage` and `cost` are its portion of the request's totals."""

    model: str
    state: State
    question: Question
    answer: Answer
    answered_by: str | None = None
    usage: Usage = Usage()  # noqa: RUF009
    cost: float | None = None


@dataclass(frozen=True, slots=True)
class _RecordingFile:
    version: Literal[1, 2]
    answers: tuple[RecordedAnswer, ...]


class Recording:
    """A file of recorded answers, to which concurrent threads and processes may add. A missing file is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._answers = self._read_file()

    def find_answer(self, model_name: str, state: State, question: Question) -> RecordedAnswer | None:
        return self._answers.get(_build_key(model_name, state, question))

    def find_answers(self, model_name: str, request: Request) -> dict[str, RecordedAnswer]:
        """Return the recorded answers to the questions of `request`, by question id."""
        return {
            question_id: record
            for question_id, question in request.questions.items()
            if (record := self.find_answer(model_name, request.state, question))
        }

    def add_answers(self, records: Iterable[RecordedAnswer]) -> None:
        """Merge `records` into the file. Existing answers take precedence, so recording and replay match."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A lock file is never deleted, so it is stored outside the user's project.
        with FileLock(user_cache_path("adjudge") / "recording.lock"):
            answers = _index_answers(records) | self._read_file()
            version: Literal[1, 2] = 2 if any(record.answer.format_version > 1 for record in answers.values()) else 1
            self._write_file(_RecordingFile(version, tuple(answers[key] for key in sorted(answers))))
            self._answers = answers

    def _read_file(self) -> dict[_RecordingKey, RecordedAnswer]:
        try:
            content, required_keys = self.path.read_bytes(), ("version", "answers")
            file = parse_versioned_json(
                _RecordingFile, content, format_name="recording", required_keys=required_keys, max_version=2
            )
            for record in file.answers:
                question_id = record.question.instructions
                reply = Reply(record.answered_by, {question_id: record.answer}, record.usage, record.cost)
                check_reply(Request(record.state, {question_id: record.question}), reply)
        except FileNotFoundError:
            return {}
        except (OSError, InputError, ModelError) as error:
            hint = "To recreate it, delete it and run pytest --adjudge-record."
            raise InputError(f"Cannot use {self.path}: {str(error).rstrip('.')}. {hint}") from None
        return _index_answers(file.answers)

    def _write_file(self, file: _RecordingFile) -> None:
        data = get_type_adapter(_RecordingFile).dump_python(file, mode="json")
        for record in data["answers"]:
            for key in ("question", "answer"):
                record[key] = {name: value for name, value in record[key].items() if value is not None}
        write_file_atomically(self.path, json.dumps(data, indent=2, ensure_ascii=False).encode() + b"\n")


def _build_key(model_name: str, state: State, question: Question) -> _RecordingKey:
    return model_name, json.dumps(state, ensure_ascii=False), question.key


def _index_answers(records: Iterable[RecordedAnswer]) -> dict[_RecordingKey, RecordedAnswer]:
    return {_build_key(record.model, record.state, record.question): record for record in records}


class ReplayModelFactory:
    """A `ModelWrapper` that substitutes replay models, and collects their failures for the test report."""

    def __init__(self, recording: Recording, root_directory: Path, *, should_record: bool) -> None:
        self.recording, self.should_record, self._root_directory = recording, should_record, root_directory
        self._failures: list[str] = []
        self._endpoints: dict[str, str] = {}

    def __call__(self, model: BaseModel, is_escalation: bool) -> BaseModel:
        if model.provider in _EXCLUDED_PROVIDERS:
            return model
        # A model directory must have the same recorded name in every checkout.
        name = model.full_name.replace(f"{self._root_directory}{os.sep}", "").replace(os.sep, "/")
        return _ReplayModel(model, f"then {name}" if is_escalation else name, self)

    def register_endpoint(self, name: str, endpoint: str) -> None:
        """Raise `ModelError` if `name` already has another endpoint, since a recording contains no URL."""
        if self._endpoints.setdefault(name, endpoint) != endpoint:
            raise self.report_failure(
                f"Two servers have the model name {name}, and a recording cannot distinguish them. "
                "Rename the model of one, or mark its tests adjudge_live."
            )

    def report_failure(self, message: str) -> ModelError:
        """Fail the current test with `message`, and return the corresponding error."""
        self._failures.append(message)
        return ModelError(message)

    def drain_failures(self) -> list[str]:
        """Remove and return the distinct failure messages."""
        return list(dict.fromkeys(self._failures.pop(0) for _ in range(len(self._failures))))


class _ReplayModel(BaseModel):
    """Answers from the recording, even while adding to it, so a test receives the same replies on every run."""

    def __init__(self, model: BaseModel, recorded_name: str, factory: ReplayModelFactory) -> None:
        self._model, self._recorded_name, self._factory = model, recorded_name, factory
        self.provider, self.name = model.provider, model.name
        self.endpoint, self.batch_size = model.endpoint, model.batch_size

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        self._factory.register_endpoint(self._recorded_name, self.endpoint)
        try:
            errors = self._record_answers(requests) if self._factory.should_record else {}
        except (AdjudgeError, OSError) as error:
            self._report_recording_failure(error)
            raise
        return [errors.get(index) or self._build_reply(request) for index, request in enumerate(requests)]

    def version(self) -> str | None:
        return self._model.version()

    def select_member(self, question: Question) -> BaseModel:
        return self._model.select_member(question)

    def has_learned_from(self, state: State) -> bool:
        return self._model.has_learned_from(state)

    def get_capacity(self) -> int:
        return self._model.get_capacity()

    def estimate(self, request: Request) -> Estimate:
        return self._model.estimate(request)

    def close(self) -> None:
        self._model.close()

    def _exclude_recorded_questions(self, request: Request) -> Request:
        records = self._factory.recording.find_answers(self._recorded_name, request)
        questions = {
            question_id: question for question_id, question in request.questions.items() if question_id not in records
        }
        return replace(request, questions=frozendict(questions))

    def _record_answers(self, requests: Sequence[Request]) -> dict[int, ModelError]:
        """Record the real model's answers to unrecorded questions, and return its errors by request index."""
        indexed_requests = enumerate(map(self._exclude_recorded_questions, requests))
        new_requests = {index: request for index, request in indexed_requests if request.questions}
        replies = self._model.answer(list(new_requests.values())) if new_requests else ()
        records: list[RecordedAnswer] = []
        errors = {}
        for (index, request), reply in zip(new_requests.items(), replies, strict=True):
            try:
                records += _split_reply(self._recorded_name, request, reply)
            except ModelError as error:
                errors[index] = error
                # The runtime splits and retries a request that is too large.
                if not isinstance(error, RequestTooLarge) or len(request.questions) == 1:
                    self._report_recording_failure(error)
        if records:
            self._factory.recording.add_answers(records)
        return errors

    def _report_recording_failure(self, error: Exception) -> None:
        # Without this failure, the test could pass during recording and then fail on replay.
        self._factory.report_failure(f"An answer of {self._recorded_name} could not be recorded: {error}")

    def _build_reply(self, request: Request) -> Reply | ModelError:
        recording = self._factory.recording
        records = recording.find_answers(self._recorded_name, request)
        if missing_keys := [
            question.key for question_id, question in request.questions.items() if question_id not in records
        ]:
            lines = [
                f"Never recorded in {recording.path}. To add it, run pytest --adjudge-record.",
                f"  model:    {self._recorded_name}",
                f"  state:    {escape_text(format_state(request.state), 300)}",
                *(f"  question: {escape_text(key, 300)}" for key in missing_keys),
            ]
            return self._factory.report_failure("\n".join(lines))
        version, *other_versions = {record.answered_by for record in records.values()}
        if other_versions:
            # A reply names one version, and this error makes the runtime split the request and retry.
            return RequestTooLarge(
                f"The recorded answers are from {len(other_versions) + 1} versions of {self._recorded_name}."
            )
        usages = [record.usage for record in records.values()]
        usage = Usage(sum(usage.input_tokens for usage in usages), sum(usage.output_tokens for usage in usages))
        cost = sum_costs([record.cost for record in records.values()])
        return Reply(version, {question_id: record.answer for question_id, record in records.items()}, usage, cost)


def _split_reply(model_name: str, request: Request, reply: Reply | ModelError) -> Iterator[RecordedAnswer]:
    if isinstance(reply, ModelError):
        raise reply
    check_reply(request, reply)
    question_count = len(request.questions)
    input_tokens, output_tokens = reply.usage.input_tokens, reply.usage.output_tokens
    cost = None if reply.cost is None else round(reply.cost / question_count, 15)
    for index, (question_id, question) in enumerate(request.questions.items()):
        # Adding `index` distributes the remainder, so the integer portions sum to the request's totals.
        usage = Usage((input_tokens + index) // question_count, (output_tokens + index) // question_count)
        yield RecordedAnswer(model_name, request.state, question, reply.answers[question_id], reply.model, usage, cost)


def install_replay(config: pytest.Config, recording_path: str, *, should_record: bool) -> None:
    """Replace the models of every engine with the recording, until pytest cleans up `config`."""
    root_directory = config.inipath.parent if config.inipath else config.rootpath
    try:
        recording = Recording(root_directory / recording_path)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    factory, stack = ReplayModelFactory(recording, root_directory, should_record=should_record), ExitStack()
    stack.enter_context(override_models(factory))
    config.add_cleanup(stack.close)
    config.pluginmanager.register(_ReplayPlugin(factory), "adjudge-replay")


class _ReplayPlugin:
    def __init__(self, factory: ReplayModelFactory) -> None:
        self._factory = factory

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with override_models(None if item.get_closest_marker("adjudge_live") else self._factory):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Fail a test that had a replay failure, even if the program under test caught the `ModelError`."""
        report = yield
        if not (failures := self._factory.drain_failures()):
            return report
        if len(failures) > _MAX_REPORTED_FAILURES:
            failures[_MAX_REPORTED_FAILURES:] = [f"And {len(failures) - _MAX_REPORTED_FAILURES} more."]
        # A new report has no xfail state, which would exclude this failure from the exit code.
        failure_report = pytest.TestReport.from_item_and_call(item, call)
        failure_report.outcome, failure_report.longrepr = "failed", "\n\n".join(failures)
        if report.failed:
            failure_report.sections.append(("Original test failure", report.longreprtext))
        return failure_report
