"""Measure each feature through each interface, relative to a peer library or a baseline from the same run.

Without a SUITE argument, every suite runs. Other CPU load distorts the results.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from adjudge.models.local.inference import count_available_cpus
from benchmarks import cli, embedded_model, hosted, library
from benchmarks.datasets import create_argument_parser

# Each function takes the parsed options, and yields measurements.
_FUNCTION_SUITES = {
    "messages": embedded_model.measure_messages,
    "passages": embedded_model.measure_passages,
    "many_options": embedded_model.measure_large_choice,
    "startup": embedded_model.measure_startup,
    "rate_limits": hosted.measure_rate_limits,
    "overhead": library.measure_overhead,
    "grading": library.measure_grading,
    "formats": cli.measure_formats,
    "cached": cli.measure_cached_run,
    "scaling": cli.measure_scaling,
    "request_overhead": hosted.measure_request_overhead,
    "dataframes": library.measure_dataframes,
    "serving": cli.measure_server,
}
# Each command is a module of this package and its arguments. The first command that reads {ledger} populates it.
_COMMAND_SUITES = {
    "templates": ["templates"],
    "ledger": [
        "ledger recording",
        *(f"ledger {name} {{ledger}} --size {{size}}" for name in ("queries", "verify", "what-if")),
    ],
    "learning": ["learning --data {data} --only banking77 --seeds 1"],
    "integrations": ["integrations"],
    "cluster": ["cluster"],
    "viewer": ["viewer {ledger} --size {size}"],
}


def main() -> None:
    suite_names = [*_FUNCTION_SUITES, *_COMMAND_SUITES]
    parser = create_argument_parser(__doc__)
    parser.add_argument("suites", nargs="*", choices=suite_names, metavar="SUITE", help=", ".join(suite_names))
    parser.add_argument(
        "--peer-python", type=Path, default=".venv-peers/bin/python", help="an interpreter with torch and transformers"
    )
    parser.add_argument("--size", type=int, default=1_000_000, help="row count of the largest file and ledger")
    parser.add_argument("--cached", type=int, default=25_000, help="row count of the cached run")
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}, {count_available_cpus()} CPUs")
    with TemporaryDirectory() as directory:
        placeholders = {**vars(options), "ledger": Path(directory, "ledger.db")}
        for name in options.suites or suite_names:
            print(f"\n{name}", flush=True)
            for measurement in _FUNCTION_SUITES[name](options) if name in _FUNCTION_SUITES else ():
                print(measurement, flush=True)
            for command in _COMMAND_SUITES.get(name, ()):
                module, *arguments = (argument.format_map(placeholders) for argument in command.split())
                subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)


main()
