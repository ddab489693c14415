import os
import threading

import pytest

from adjudge.core.errors import InputError
from adjudge.tables import open_table
from tests.tables.sample_files import COMMA_TEXT, EXPECTED_ROWS


def test_named_pipe_is_readable_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "in.csv")
    threading.Thread(target=pipe.write_bytes, args=[COMMA_TEXT.encode()], daemon=True).start()

    with open_table(pipe) as table:
        assert list(table.iter_rows()) == list(table.iter_rows()) == EXPECTED_ROWS


def test_file_changed_after_validation_is_rejected(read_rows, tmp_path):
    read_rows(COMMA_TEXT)
    (tmp_path / "in.csv").write_text("other\n")

    with pytest.raises(InputError, match="changed after it was validated"):
        list(read_rows.table.iter_rows())
