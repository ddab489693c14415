"""CPU time per decision through each hosted provider, through the pytest plugin's replay, and with tracing.

This suite runs in a separate process, because the global tracer provider cannot be unset.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from typesafe_sdk import TypeSafeClient

from adjudge import Judge
from adjudge.runtime.engine import override_models
from adjudge.testing.replay import Recording, ReplayModelFactory
from benchmarks.datasets import generate_messages
from benchmarks.hosted import start_fake_server
from benchmarks.instant_model import InstantModel
from benchmarks.measurement import Measurement, measure_cpu_microseconds

_SENTENCE = "The customer asks for a refund."
_TEXTS = list(generate_messages(500))
_CONCURRENCY = 32
_MODELS = ("typesafe/jev-latest", "openrouter/typesafe/jev-1.13", "openai/gpt-6-luna")


def measure_integrations() -> Iterator[Measurement]:
    with start_fake_server(latency_seconds=0.05) as (url, _):
        for provider, base_url in (("TYPESAFE", url), ("OPENROUTER", f"{url}/api/v1"), ("OPENAI", f"{url}/v1")):
            os.environ.update({f"{provider}_BASE_URL": base_url, f"{provider}_API_KEY": "a-key-for-loopback"})
        sdk_time_us = _measure_sdk(url)
        for model in _MODELS:
            cpu_time_us = _measure_model(model)
            yield Measurement(f"{model}, on loopback", cpu_time_us, "µs", "the SDK, equal concurrency", sdk_time_us)
        yield Measurement("replayed by the pytest plugin", _measure_replay(), "µs", "the SDK", sdk_time_us)
    run_batch = Judge(InstantModel()).each(_TEXTS).where(_SENTENCE).run
    untraced_time_us = measure_cpu_microseconds(run_batch, len(_TEXTS))
    trace.set_tracer_provider(TracerProvider())
    cpu_time_us = measure_cpu_microseconds(run_batch, len(_TEXTS))
    yield Measurement("traced, with no exporter", cpu_time_us, "µs", "no tracer provider", untraced_time_us)


def _measure_sdk(url: str) -> float:
    with TypeSafeClient(api_key="key", base_url=url) as client, ThreadPoolExecutor(_CONCURRENCY) as executor:
        send_request = partial(client.system_one, questions={"q": {"type": "noul", "instructions": _SENTENCE}})
        return measure_cpu_microseconds(lambda: list(executor.map(send_request, _TEXTS)), len(_TEXTS))


def _measure_model(model: str) -> float:
    with Judge(model, concurrency=_CONCURRENCY) as judge:
        return measure_cpu_microseconds(judge.each(_TEXTS).where(_SENTENCE).run, len(_TEXTS))


def _measure_replay() -> float:
    """Record the answers, and return the CPU time of replaying them."""
    with TemporaryDirectory() as directory:
        recording = Recording(Path(directory, "answers.json"))
        for should_record in (True, False):
            with override_models(ReplayModelFactory(recording, Path(directory), should_record=should_record)):
                cpu_time_us = _measure_model(_MODELS[0])
    return cpu_time_us


if __name__ == "__main__":
    for measurement in measure_integrations():
        print(measurement, flush=True)
