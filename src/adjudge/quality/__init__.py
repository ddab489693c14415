"""Measures and improves a rule on labelled rows: `grade`, `certify` and `learn`."""
