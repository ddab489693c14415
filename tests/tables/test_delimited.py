import csv

import pytest

from adjudge.core.errors import InputError


def test_stray_quotes_in_tsv_merge_no_rows(read_rows):
    rows = read_rows('id\tbody\na\t"Awful\nb\tfine\nc\tit is 5"\n', "in.tsv")

    assert [row["body"] for row in rows] == ['"Awful', "fine", 'it is 5"']


def test_stray_quotes_around_numbered_rows_are_rejected(read_rows):
    with pytest.raises(InputError, match="line 2: a cell opens with a quote"):
        read_rows('id,body\n1,"Awful\n2,fine\n3,it is 5"\n')


def test_ambiguous_multiline_cell_is_reported(read_rows):
    assert len(read_rows('id,body\na,"Awful\nb,fine\nc,it is 5"\n')) == 1
    assert "line 2: a quoted cell spans lines" in read_rows.table.notes[0]


@pytest.mark.parametrize("cell", ["a\r\nb", "a\0b", "~{ab~} +ADw-", "x" * 3_000_000], ids=range(4))
def test_unusual_cells_are_unchanged(read_rows, cell):
    field_size_limit = csv.field_size_limit()

    assert read_rows(f'id,body\n1,"{cell}"\n') == [{"id": "1", "body": cell}]
    assert csv.field_size_limit() == field_size_limit


@pytest.mark.parametrize("expected_columns", [(), ("body",)])
@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "", "Late; again, too", '"Great" she said'],
        ["Thanks, all good", "Sorry, no", "Yes, please"],
        ["red,green", "It costs 1,000", "fine", "thanks"],
    ],
)
def test_single_column_of_prose_is_not_split(read_rows, lines, expected_columns):
    content = "\n".join(["body", *lines, "", ""])

    assert read_rows(content, expected_columns=expected_columns) == [{"body": line} for line in lines]


def test_unquoted_tsv_preserves_quotes(read_rows):
    rows = read_rows('id\tbody\n1\t"Hi" he said\n2\t"open\n', "in.tsv")

    assert [row["body"] for row in rows] == ['"Hi" he said', '"open']


def test_separator_tie_uses_first_line_as_header(read_rows):
    assert read_rows("id;body\na;b,c\nd;e,f\n") == [{"id": "a", "body": "b,c"}, {"id": "d", "body": "e,f"}]


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize(
    "template",
    [
        "id;body\na;{0}\nb;{0}\nc;{0}\n",
        '"id";"body"\n"a";"{0}"\n"b";"{0}"\n"c";"{0}"\n',
        "id; body\na; {0}\nb; {0}\nc; {0}\n",
        "id;body;note\na;{0};x\nb;{0}\nc;{0}\n",
        "Tickets\nid;body\na;{0}\nb;{0}\nc;{0}\n",
        "Tickets, March\n\nid;body\na;{0}\nb;{0}\nc;{0}\n",
    ],
    ids=["unquoted", "quoted", "initial_space", "short_rows", "title", "title_with_comma"],
)
def test_constant_comma_count_does_not_override_separator(read_rows, separator, template):
    body = "red,green,blue,cyan"

    rows = read_rows(template.format(body).replace(";", separator))

    assert [(row["id"], row["body"]) for row in rows] == [("a", body), ("b", body), ("c", body)]


@pytest.mark.parametrize("header", ["id; body", "id;body;note"])
def test_constant_comma_count_drops_no_row_under_undetected_header(read_rows, header):
    rows = read_rows(f"Tickets\n{header}\na; x,y,z,w\nb; x,y,z,w\n")

    assert rows == [{"Tickets": line} for line in (header, "a; x,y,z,w", "b; x,y,z,w")]


def test_constant_comma_count_does_not_mask_extra_cell(read_rows):
    with pytest.raises(InputError, match="line 3: the row has 3 cells"):
        read_rows("id;body\na;x,y,z\nb;x,y;w,z\nc;x,y,z\n")


@pytest.mark.parametrize(
    "content",
    [
        "Tickets;March\nid,body,team\n1,a;b,x\n2,c;d,y\n3,e;f,z\n",
        "Tickets;March\nid,body;note,team\n1,a,x\n2,c,y\n3,e,z\n",
        "Tickets, March\nid;price, net;team\n1;2,5;x\n2;3,5;y\n3;4,5;z\n",
        "Tickets, March\nid;name, initial;team\n1;Doe, J;x\n2;Roe, R;y\n3;Poe, E;z\n",
    ],
)
def test_title_with_other_separator_is_skipped(read_rows, content):
    assert [row["id"] for row in read_rows(content)] == ["1", "2", "3"]
