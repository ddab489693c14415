"""Exact binomial tests and intervals. scipy is imported on first use, to keep start-up fast."""

from collections.abc import Sequence


def compute_confidence_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval of a proportion, or (0, 1) if there are no trials."""
    from scipy.stats import binomtest

    if not trial_count:
        return 0.0, 1.0
    lower_bound, upper_bound = binomtest(int(success_count), int(trial_count)).proportion_ci()
    return float(lower_bound), float(upper_bound)


def has_significant_difference(contingency_table: Sequence[Sequence[int]]) -> bool:
    """Return whether the rows of a 2 by 2 table differ at p < 0.001, by Fisher's exact test."""
    from scipy.stats import fisher_exact

    return bool(fisher_exact(contingency_table).pvalue < 0.001)
