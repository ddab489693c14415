import pytest

from adjudge.core.formatting import option_formatter
from adjudge.tables import open_table


@pytest.fixture(autouse=True)
def _format_options_as_flags():
    """Name options in error messages as the command line does."""
    with option_formatter.set(lambda keyword: "--" + keyword.replace("_", "-")):
        yield


@pytest.fixture
def read_rows(tmp_path):
    """Return a function that saves a file and reads its rows. Its `table` attribute is the last table opened."""

    def read_rows(content, name="in.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_table(path, **options) as table:
            rows = list(table.iter_rows())
            assert table.row_count == len(rows)
            read_rows.table = table
            return rows

    return read_rows
