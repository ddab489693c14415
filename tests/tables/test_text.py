import pytest

from adjudge.core.errors import InputError
from adjudge.tables import read_text
from tests.tables.sample_files import COMMA_TEXT, EXPECTED_ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It’s late, and I paid €20", "cp1252"),
        ("Müller möchte Geld zurück", "cp850"),
        ("Dziękuję, proszę o zwrot pieniędzy", "cp1250"),
        ("注文した商品がまだ届いていません", "cp932"),
        ("ASCII text", "utf-16-le"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("padding_row_count", [0, 2000])
def test_legacy_encoding_must_be_specified(read_rows, text, encoding, padding_row_count):
    content = ("id;body\n" + "1;ASCII text only\n" * padding_row_count + f"2;{text}\n").encode(encoding)

    with pytest.raises(InputError, match="--encoding"):
        read_rows(content)
    assert read_rows(content, encoding=encoding)[-1] == {"id": "2", "body": text}


def test_decoding_error_previews_cp1252(read_rows):
    with pytest.raises(InputError, match=r'line 2.*--encoding cp1252.*"Zoë"'):
        read_rows("name;team\nZoë;billing\n".encode("cp1252"))


def test_byte_order_mark_overrides_encoding(read_rows):
    assert read_rows(COMMA_TEXT.encode("utf-8-sig"), encoding="cp1252") == EXPECTED_ROWS


@pytest.mark.parametrize("encoding", ["latin-99", "base64", ""])
def test_unknown_encoding_is_rejected(read_rows, encoding):
    with pytest.raises(InputError, match="--encoding must be a text encoding"):
        read_rows(COMMA_TEXT, encoding=encoding)


def test_each_line_is_one_row(read_rows):
    assert read_rows("a,b\r\n\r\nc\u2028d\n\n", "in.txt") == [{"text": "a,b"}, {"text": ""}, {"text": "c\u2028d"}]


def test_read_text_uses_byte_order_mark(tmp_path):
    (tmp_path / "rules.toml").write_bytes('when = "Déçu"\r\n'.encode("utf-16"))

    assert read_text(tmp_path / "rules.toml") == 'when = "Déçu"\n'
    with pytest.raises(InputError, match=r"other\.toml does not exist"):
        read_text(tmp_path / "other.toml")
