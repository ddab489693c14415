"""The accuracy of a learned model that escalates uncertain answers to hosted Jev, replayed from a recording.

The models are trained on banking77's training labels. Nothing is fitted to the recorded answers.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from adjudge import BaseModel, ChoiceAnswer, Judge, Policy, Reply, Request, Rule
from benchmarks.datasets import Row, create_argument_parser, load_dataset
from benchmarks.learning import build_choice_rule, is_correct, sample_per_class, train_model
from benchmarks.suite.choices import BANKING_QUESTION

_DEFAULT_CONFIDENCE = Policy().choice.min_confidence
_CONFIDENCE_THRESHOLDS = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, _DEFAULT_CONFIDENCE, 0.9, 0.95, 0.99, 1.0)
_DEFAULT_CONFIDENCE_INDEX = _CONFIDENCE_THRESHOLDS.index(_DEFAULT_CONFIDENCE)
_COLOURS = ("#b45309", "#1d4ed8")
_Y_MIN, _Y_MAX, _Y_STEP = 0.74, 0.88, 0.02


class CurvePoint(NamedTuple):
    escalation_rate: float
    accuracy: float


class RecordedJevModel(BaseModel):
    """Replays Jev's answers. Only the top probability is recorded, so the remainder is distributed uniformly."""

    provider, name, batch_size = "replay", "jev", 128

    def __init__(self, rows: Sequence[Row]) -> None:
        self._answer_by_text = {row["text"]: row["jev"] for row in rows}

    def version(self) -> str:
        return self.name

    def answer(self, requests: Sequence[Request], /) -> list[Reply]:
        return [
            Reply(self.name, {key: self._build_answer(request, key) for key in request.questions})
            for request in requests
        ]

    def _build_answer(self, request: Request, key: str) -> ChoiceAnswer:
        answer, options = self._answer_by_text[request.state], request.questions[key].criteria
        probabilities = dict.fromkeys(options, (1 - answer["probability"]) / (len(options) - 1))
        return ChoiceAnswer.from_probabilities(probabilities | {answer["choice"]: answer["probability"]})


def _measure_point(judge: Judge, rule: Rule[Any], rows: Sequence[Row], confidence: float) -> CurvePoint:
    expression = judge.each([row["text"] for row in rows]).with_policy(choice_confidence=confidence).ask(rule=rule)
    results = [outcome.judgments for outcome in expression.stream()]
    return CurvePoint(
        mean(any(request.model == RecordedJevModel.name for request in result.evidence.requests) for result in results),
        mean(is_correct(result.evaluations["rule"], row) for result, row in zip(results, rows, strict=True)),
    )


def _measure_curve(train_rows: Sequence[Row], test_rows: Sequence[Row]) -> list[CurvePoint]:
    rule, jev_model = build_choice_rule(train_rows, BANKING_QUESTION), RecordedJevModel(test_rows)
    with train_model(rule, train_rows) as report, Judge(report.model, escalate_to=jev_model, cache=True) as judge:
        return [_measure_point(judge, rule, test_rows, confidence) for confidence in _CONFIDENCE_THRESHOLDS]


def _measure_mean_curve(
    train_rows: Sequence[Row], test_rows: Sequence[Row], labels_per_class: int, seed_count: int
) -> list[CurvePoint]:
    curves = []
    for seed in range(seed_count):
        curves.append(_measure_curve(sample_per_class(train_rows, labels_per_class, seed), test_rows))
        print(f"{labels_per_class} per class, seed {seed}: {_format_summary(curves[-1])}", flush=True)
    return [CurvePoint(*map(mean, zip(*points, strict=True))) for points in zip(*curves, strict=True)]


def _format_summary(curve: Sequence[CurvePoint]) -> str:
    escalation_rate, accuracy = curve[_DEFAULT_CONFIDENCE_INDEX]
    return f"without escalation {curve[0].accuracy:.3f}, cascade {accuracy:.3f}, escalated {escalation_rate:.3f}"


def _to_pixels(point: tuple[float, float]) -> tuple[int, int]:
    x, y = point
    return round(60 + 440 * x), round(250 - 230 * (y - _Y_MIN) / (_Y_MAX - _Y_MIN))


def _render_line(points: Sequence[tuple[float, float]], attributes: str) -> str:
    coordinates = " ".join("{},{}".format(*_to_pixels(point)) for point in points)
    return f'<polyline points="{coordinates}" fill="none" {attributes}/>'


def _render_text(point: tuple[float, float], text: str, attributes: str) -> str:
    return '<text x="{}" y="{}" {}>{}</text>'.format(*_to_pixels(point), attributes, text)


def _render_axes() -> list[str]:
    elements = [_render_text((0.5, _Y_MIN), "Escalation rate", 'dy="38" text-anchor="middle"')]
    elements.append('<text transform="translate(16 135) rotate(-90)" text-anchor="middle">Accuracy</text>')
    for y in (_Y_MIN + _Y_STEP * index for index in range(round((_Y_MAX - _Y_MIN) / _Y_STEP) + 1)):
        elements.append(_render_line([(0, y), (1, y)], 'stroke="#e5e5e5"'))
        elements.append(_render_text((0, y), f"{y:.2f}", 'dx="-8" dy="4" text-anchor="end"'))
    x_ticks = (index / 5 for index in range(6))
    return elements + [_render_text((x, _Y_MIN), f"{x:.0%}", 'dy="18" text-anchor="middle"') for x in x_ticks]


def _render_plot(curves: Mapping[int, Sequence[CurvePoint]], jev_accuracy: float) -> str:
    elements = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="530" height="300" font-family="sans-serif" font-size="12">',
        '<rect width="530" height="300" fill="#fff"/>',
        *_render_axes(),
        _render_line([(0, jev_accuracy), (1, jev_accuracy)], 'stroke="#555" stroke-dasharray="4"'),
        _render_text((0.6, jev_accuracy), "Jev only", 'dy="14" fill="#555"'),
    ]
    for (labels_per_class, curve), colour in zip(curves.items(), _COLOURS, strict=True):
        default_point = curve[_DEFAULT_CONFIDENCE_INDEX]
        elements.append(_render_line(curve, f'stroke="{colour}" stroke-width="2"'))
        elements.append('<circle cx="{}" cy="{}" r="4" fill="{}"/>'.format(*_to_pixels(default_point), colour))
        elements.append(
            _render_text(default_point, f"{labels_per_class} labels per class", f'dy="-12" fill="{colour}"')
        )
    return "\n".join([*elements, "</svg>\n"])


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="number of random training samples")
    parser.add_argument("--plot", type=Path, help="write an SVG plot of accuracy against escalation rate")
    options = parser.parse_args()
    test_rows = load_dataset(options.data, "jev_banking77")
    test_texts = {row["text"] for row in test_rows}
    train_rows = [row for row in load_dataset(options.data, "banking77_train") if row["text"] not in test_texts]
    jev_accuracy = mean(row["jev"]["choice"] == row["label"] for row in test_rows)
    curves = {
        labels_per_class: _measure_mean_curve(train_rows, test_rows, labels_per_class, options.seeds)
        for labels_per_class in (3, 10)
    }
    print(f"Jev only: {jev_accuracy:.3f}")
    for labels_per_class, curve in curves.items():
        print(f"{labels_per_class} per class, mean: {_format_summary(curve)}")
    if options.plot:
        options.plot.write_text(_render_plot(curves, jev_accuracy), encoding="utf-8")


if __name__ == "__main__":
    main()
