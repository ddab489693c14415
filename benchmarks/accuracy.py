"""The embedded model's coverage and error rate under the default policy, with each source held out of its fit."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.table import Table

from adjudge import LocalModel, Request
from adjudge.core.questions import NoulQuestion
from adjudge.models.local import stages as presets
from adjudge.models.local.stages import StageRouter, Stages
from benchmarks.calibrate import CalibratorName, GradedAnswer, fit_calibration, grade_answer, load_training_tasks
from benchmarks.datasets import create_argument_parser, load_dataset
from benchmarks.logits import compute_answers, compute_logits
from benchmarks.suite import Example, Tasks, get_source, load_suite_dataset
from benchmarks.suite.choices import load_language_choice_tasks
from benchmarks.suite.conditions import (
    load_detection_tasks,
    load_language_tasks,
    load_minimal_pairs,
    load_translation_tasks,
)

type SourceGrades = dict[str, list[GradedAnswer]]


def report_conditions(stages: Stages, data_directory: Path) -> None:
    grades = _cross_validate("condition", stages, data_directory)
    sources = sorted(grades, key=lambda source: fmean(grade.is_correct for grade in grades[source]))
    hardest_grades = [grade for source in sources[: len(sources) // 3] for grade in grades[source]]
    _print_table("Yes/no", {source: grades[source] for source in sources}, {"least accurate third": hardest_grades})


def report_choices_and_scales(stages: Stages, data_directory: Path) -> None:
    choice_grades, scale_grades = (_cross_validate(name, stages, data_directory) for name in ("choice", "scale"))
    grades = {f"choice: {source}": values for source, values in choice_grades.items()}
    grades |= {f"scale: {source}": values for source, values in scale_grades.items()}
    subtotals = {"choices": _merge_grades(choice_grades), "scales": _merge_grades(scale_grades)}
    _print_table("Choices and scales", grades, subtotals)


def report_minimal_pairs(stages: Stages, _data_directory: Path) -> None:
    examples = load_minimal_pairs("held_out_pairs")
    _print_table("Minimal pairs that no fit includes", {"pairs": _grade_examples(examples, StageRouter(stages))})


def report_languages(stages: Stages, data_directory: Path) -> None:
    """Grade each language of sib200 under a fit without it, and then under a fit without any of sib200."""
    tasks = load_language_tasks(data_directory)
    _print_table("sib200, each language held out", _cross_validate("condition", stages, data_directory, tasks))
    training_tasks = load_training_tasks("condition", stages, data_directory)
    task_logits = compute_logits({name: training_tasks[name] for name in training_tasks.keys() - tasks}, stages)
    held_out_stages = replace(stages, calibration=fit_calibration("condition", task_logits, stages.calibration))
    _print_table("sib200, all held out", _grade_tasks(tasks, held_out_stages))
    _print_table("Customer messages, in the fit", _grade_tasks(load_translation_tasks(), stages))
    _print_table("sib200 as a choice of 7", _grade_tasks(load_language_choice_tasks(data_directory), stages))


def report_detection(_data_directory: Path) -> None:
    """Grade `local` with language detection, without and with the multilingual models."""
    for is_multilingual in (False, True):
        router = presets.build_router(None, is_multilingual)
        grades = {kind: _grade_examples(examples, router) for kind, examples in load_detection_tasks().items()}
        _print_table(f"Languages that are hard to detect, {is_multilingual=}", grades)


def report_sentences(stages: Stages, _data_directory: Path) -> None:
    rules = [row | rule for row in load_suite_dataset("long_texts") for rule in row["rules"] if rule["label"]]
    answers = compute_answers(
        [Example(rule["text"], NoulQuestion(rule["rule"]), True) for rule in rules], StageRouter(stages)
    )
    matches = [
        sentence.text in rule["sentence"] or rule["sentence"] in sentence.text
        for rule, answer in zip(rules, answers, strict=True)
        if grade_answer(answer, True).is_decided and (sentence := answer.supporting_sentence)
    ]
    print(f"The supporting sentence is the labelled one in {sum(matches)} of {len(matches)} decided yeses.")


def report_token_estimates(data_directory: Path) -> None:
    model, question = LocalModel("local-fast"), NoulQuestion("The writer asks for help.")
    texts_by_name = {
        "messy texts": [row["text"] for row in load_suite_dataset("long_texts")],
        **{
            name: [row["text"] for row in load_dataset(data_directory, name)[:36]]
            for name in ("pubmedqa", "legalbench_contracts", "sms_spam")
        },
    }
    for name, texts in texts_by_name.items():
        for text_count in (1, 6):
            states = ["\n\n".join(texts[start : start + text_count]) for start in range(0, len(texts), text_count)]
            requests = [Request(state, {"q": question}) for state in states]
            estimated_token_count = sum(model.estimate(request).tokens for request in requests)
            used_token_count = sum(reply.usage.input_tokens for reply in model.answer(requests))
            print(
                f"{name}, {text_count} per row: estimated {estimated_token_count:,} tokens, "
                f"used {used_token_count:,} ({estimated_token_count / used_token_count:.2f})"
            )


def _cross_validate(
    name: CalibratorName, stages: Stages, data_directory: Path, test_tasks: Tasks | None = None
) -> SourceGrades:
    """Grade each source of `test_tasks`, by default the training tasks, under a fit to all other sources."""
    tasks = load_training_tasks(name, stages, data_directory)
    test_tasks, task_logits = test_tasks or tasks, compute_logits(tasks, stages)
    grades: SourceGrades = {}
    for source in dict.fromkeys(map(get_source, test_tasks)):
        training_logits = {task: logits for task, logits in task_logits.items() if get_source(task) != source}
        held_out_stages = replace(stages, calibration=fit_calibration(name, training_logits, stages.calibration))
        source_tasks = {task: examples for task, examples in test_tasks.items() if get_source(task) == source}
        grades |= _grade_tasks(source_tasks, held_out_stages)
    return grades


def _grade_tasks(tasks: Tasks, stages: Stages) -> SourceGrades:
    is_english = stages.first_model == presets.SMALL_REPOSITORY
    router = StageRouter(stages, fallback=None if is_english else stages)
    grades: SourceGrades = {}
    for name, examples in tasks.items():
        grades.setdefault(get_source(name), []).extend(_grade_examples(examples, router))
    return grades


def _grade_examples(examples: list[Example], router: StageRouter) -> list[GradedAnswer]:
    answers = compute_answers(examples, router)
    return [grade_answer(answer, example.label) for answer, example in zip(answers, examples, strict=True)]


def _merge_grades(grades: SourceGrades) -> list[GradedAnswer]:
    return [grade for source_grades in grades.values() for grade in source_grades]


def _print_table(title: str, grades: SourceGrades, subtotals: SourceGrades | None = None) -> None:
    table = Table("source", "rows", "accuracy", "decided", "correct if decided", "errors per 1,000", title=title)
    for name, values in (grades | (subtotals or {}) | {"all": _merge_grades(grades)}).items():
        table.add_row(
            name,
            str(len(values)),
            _format_rate(grade.is_correct for grade in values),
            _format_rate(grade.is_decided for grade in values),
            _format_rate(grade.is_correct for grade in values if grade.is_decided),
            f"{1000 * fmean(grade.is_decided and not grade.is_correct for grade in values):.1f}",
        )
    Console(width=110).print(table)


def _format_rate(flags: Iterable[bool]) -> str:
    values = list(flags)
    return f"{fmean(values):.3f}" if values else "-"


def main() -> None:
    reports: dict[str, Callable[[Path], None]] = {"tokens": report_token_estimates, "detection": report_detection}
    for model_name, stages in (("local", presets.DEFAULT_STAGES), ("local-fast", presets.FAST_STAGES)):
        reports[f"{model_name}/conditions"] = partial(report_conditions, stages)
        reports[f"{model_name}/choices"] = partial(report_choices_and_scales, stages)
        reports[f"{model_name}/pairs"] = partial(report_minimal_pairs, stages)
        reports[f"{model_name}/sentences"] = partial(report_sentences, stages)
    reports["local/languages"] = partial(report_languages, presets.LARGE_MODEL_STAGES)
    reports["local/multilingual"] = partial(report_languages, presets.ENSEMBLE_STAGES)
    reports["local-fast/multilingual"] = partial(report_languages, presets.MULTILINGUAL_STAGES)
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", action="append", choices=list(reports), help="print only this report; repeatable")
    options = parser.parse_args()
    for name in options.only or reports:
        print(f"\n{name}", flush=True)
        reports[name](options.data)


if __name__ == "__main__":
    main()
