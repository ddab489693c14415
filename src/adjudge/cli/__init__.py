"""The command line, which parses arguments, calls the library and prints the results."""

from adjudge.cli.app import main

__all__ = ["main"]
