"""The entry point of `python -m adjudge`."""

from adjudge.cli import main

raise SystemExit(main())
