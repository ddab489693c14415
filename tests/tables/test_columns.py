import pytest

from adjudge.core.errors import InputError


def test_duplicate_and_blank_headers_get_unique_names(read_rows):
    assert read_rows("a,,a,a_2\nw,x,y,z\n") == [{"a": "w", "column_2": "x", "a_3": "y", "a_2": "z"}]


def test_lookup_ignores_case_and_suggests_name(read_rows):
    read_rows("id,subject,body\n")

    assert read_rows.table.find_column(" BODY ", flag="--column") == "body"
    with pytest.raises(InputError, match=r"Its columns are: id, subject, body\. Did you mean --id body\?"):
        read_rows.table.find_column("Body text", flag="--id")
