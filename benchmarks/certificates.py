"""The rate of false certificates, their coverage relative to MAPIE's, and the accuracy of `more_labels`."""

import argparse
from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks.populations import SCENARIOS, Population, Scenario, simulate_random_model

_SMALL_SAMPLE_SCENARIOS = {
    "accurate, 40 labels": Scenario(SCENARIOS["few labels"].simulate_model, 40),
    "calibrated, 200 labels": Scenario(SCENARIOS["calibrated"].simulate_model, 200),
    "random, 40 labels": Scenario(simulate_random_model, 40),
    "random with 15% positives, 40 labels": Scenario(partial(simulate_random_model, positive_rate=0.15), 40),
}


def measure_false_certificate_rate(population: Population, label_count: int, run_count: int):
    """Return the fraction of samples whose certificate is false for the population."""
    selections = (
        population.select_thresholds(population.sample_indexes(seed, label_count)) for seed in range(run_count)
    )
    return np.mean([thresholds is not None and population.violates_goal(thresholds) for thresholds in selections])


def check_label_estimates(population: Population, label_count: int, run_count: int):
    """For each sample with an estimate of additional labels, yield whether adding them produces a certificate."""
    for seed in range(run_count):
        indexes = population.sample_indexes(seed, label_count)
        if population.select_thresholds(indexes) is None and (
            growth_factor := population.estimate_growth_factor(indexes)
        ):
            additional_indexes = population.sample_indexes(run_count + seed, int(label_count * (growth_factor - 1)))
            yield population.select_thresholds(np.r_[indexes, additional_indexes]) is not None


def _compare_with_mapie(population: Population, label_count: int, run_count: int):
    """Return the mean utility of adjudge's thresholds, and that of each MAPIE variant on the same samples."""
    from benchmarks.mapie_peer import select_mapie_thresholds

    samples = [population.sample_indexes(seed, label_count) for seed in range(run_count)]
    utility = np.mean([population.compute_utility(population.select_thresholds(indexes)) for indexes in samples])
    mapie_utilities = defaultdict(list)
    for indexes in samples:
        for variant, thresholds in select_mapie_thresholds(population, indexes).items():
            mapie_utilities[variant].append(population.compute_utility(thresholds))
    return utility, {variant: np.mean(values) for variant, values in mapie_utilities.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--peer-runs", type=int, default=100, help="requires `pip install mapie`, unless 0")
    parser.add_argument("--size", type=int, default=10_000, help="row count of each population")
    options, coverages = parser.parse_args(), defaultdict(list)
    for name, scenario in _SMALL_SAMPLE_SCENARIOS.items():
        results = list(check_label_estimates(Population(scenario, options.size), scenario.label_count, options.runs))
        print(f"{name}: {sum(results)} of {len(results)} label estimates were sufficient", flush=True)
    for name, scenario in SCENARIOS.items():
        population = Population(scenario, options.size)
        rate = measure_false_certificate_rate(population, scenario.label_count, options.runs)
        line = f"{name}, {scenario.label_count} labels: {rate:.1%} false"
        if options.peer_runs:
            utility, mapie_utilities = _compare_with_mapie(population, scenario.label_count, options.peer_runs)
            best_variant = max(mapie_utilities, key=mapie_utilities.get)
            holm_utility = max(value for variant, value in mapie_utilities.items() if "Holm" in variant)
            line += f"; adjudge {utility:.1%}, MAPIE's Holm {holm_utility:.1%}"
            line += f", MAPIE's maximum {mapie_utilities[best_variant]:.1%} ({best_variant})"
            if scenario.goal.max_error:
                for variant, value in {"adjudge": utility, **mapie_utilities}.items():
                    coverages[variant].append(value)
        print(line, flush=True)
    for variant, values in sorted(coverages.items(), key=lambda item: -np.mean(item[1])):
        print(f"Mean coverage under max_error, {variant}: {np.mean(values):.1%}")


if __name__ == "__main__":
    main()
