"""Apply Ray's import-time settings before pytest collects any test module that imports Ray."""

import harness.local_cluster  # noqa: F401
