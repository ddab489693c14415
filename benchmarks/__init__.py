"""Speed and accuracy benchmarks. `python -m benchmarks` runs the speed suites; some modules are also commands."""
