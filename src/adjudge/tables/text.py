"""Strict decoding of text files, the limit on row length, and the reader for plain text.

The encoding is never inferred: the same bytes are valid in most legacy encodings, and an incorrect one corrupts text.
"""

import codecs
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Self, TextIO

from adjudge.core.errors import InputError
from adjudge.tables.base import TEXT_COLUMN, FileTable, InputSource, Row, open_source, translate_read_errors
from adjudge.tables.columns import truncate_text
from adjudge.tables.header import drop_trailing_blanks

MAX_ROW_CHARS = 16_000_000

_PREFIX_BYTES = 4096
# UTF-32 is tested first, because the UTF-16-LE mark is a prefix of the UTF-32-LE mark.
_BOM_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_UNDECODED_BYTE_PATTERN = re.compile("[\udc80-\udcff]")
_WORD_PATTERN = re.compile(r'[^ \t\n,;"]+')


class RowTooLongError(InputError):
    """A row has more than `MAX_ROW_CHARS` characters."""

    def __init__(self, name: str, line_number: int) -> None:
        super().__init__(
            f"{name}, line {line_number}: the row exceeds the limit of {MAX_ROW_CHARS:,} characters. "
            "Shorten or remove it, and check that its quotes are closed."
        )


@dataclass(frozen=True, slots=True)
class TextFile:
    """A file and its encoding. `flag` is the option that sets the encoding, for error messages."""

    source: InputSource
    encoding: str
    flag: str | None = None

    @classmethod
    def from_source(cls, source: InputSource, encoding: str | None = None, flag: str | None = None) -> Self:
        """Use the encoding of the file's byte-order mark, or else `encoding`, or else UTF-8."""
        prefix = source.read_prefix(_PREFIX_BYTES)
        for bom_encoding in _BOM_ENCODINGS:
            if prefix.startswith("\ufeff".encode(bom_encoding)):
                return cls(source, bom_encoding)
        if encoding is not None:
            return cls(source, _get_codec_name(encoding, flag), flag)
        # UTF-16 without a mark is often valid UTF-8, with a null byte beside each ASCII character.
        if b"\0" in prefix[: len(prefix.partition(b"\n")[0]) + 2]:
            hint = f", or specify its encoding, such as {flag} utf-16-le" if flag else ""
            raise InputError(f"{source.name} has null bytes, so it is not UTF-8 text. Save it as UTF-8{hint}.")
        return cls(source, "utf-8", flag)

    @property
    def name(self) -> str:
        return self.source.name

    @contextmanager
    def open_stream(self, newline: str | None = None) -> Iterator[TextIO]:
        """Open a text stream that is positioned after any byte-order mark."""
        path = self.source.path
        try:
            with translate_read_errors(self.name), path.open(encoding=self.encoding, newline=newline) as stream:
                if stream.read(1) != "\ufeff":
                    stream.seek(0)
                yield stream
        except UnicodeError as error:
            raise self._create_decoding_error() from error

    def iter_lines(self, newline: str | None = None) -> Generator[str]:
        """Yield each line. Raise `RowTooLongError` before an oversized line is fully loaded."""
        with self.open_stream(newline) as stream:
            for line_number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARS:
                    raise RowTooLongError(self.name, line_number)
                yield line

    def _create_decoding_error(self) -> InputError:
        if self.encoding != "utf-8":
            hint = f", or correct {self.flag}" if self.flag else ""
            return InputError(f"{self.name} is not valid {self.encoding} text. Save it as UTF-8{hint}.")
        invalid_line_number, invalid_line = self._find_non_ascii_line(is_valid_utf8=False)
        if self.flag is None:
            hint = "Save the file as UTF-8."
        elif utf8_line_number := self._find_non_ascii_line(is_valid_utf8=True)[0]:
            hint = (
                f"Line {utf8_line_number} is UTF-8, so the file mixes encodings and no {self.flag} can decode it. "
                "Convert each part to UTF-8 before concatenating them."
            )
        else:
            invalid_word = next(filter(_UNDECODED_BYTE_PATTERN.search, _WORD_PATTERN.findall(invalid_line)), "")
            preview = truncate_text(invalid_word.encode(errors="surrogateescape").decode("cp1252", errors="replace"))
            hint = (
                f'Save the file as UTF-8 ("CSV UTF-8" in Excel), or specify its encoding. For example, '
                f'{self.flag} cp1252 (Windows, Western) decodes a word of that line as "{preview}".'
            )
        return InputError(f"{self.name}, line {invalid_line_number}: the bytes are not UTF-8. {hint}")

    def _find_non_ascii_line(self, *, is_valid_utf8: bool) -> tuple[int, str]:
        """Return the number and text of the first non-ASCII line whose validity is `is_valid_utf8`, or `(0, "")`."""
        # Invalid bytes are decoded as surrogates.
        with self.source.path.open(encoding="utf-8", errors="surrogateescape") as stream:
            for line_number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARS), ""), 1):
                if not line.isascii() and (_UNDECODED_BYTE_PATTERN.search(line) is None) == is_valid_utf8:
                    return line_number, line
        return 0, ""


def _get_codec_name(encoding: str, flag: str | None) -> str:
    try:
        # Unlike `codecs.lookup`, `str.encode` rejects codecs that are not text encodings, such as base64.
        "a".encode(encoding)
    except LookupError, ValueError:
        message = f'{flag} must be a text encoding, such as cp1252 or utf-16-le; got "{truncate_text(encoding)}".'
        raise InputError(message) from None
    return codecs.lookup(encoding).name


def read_text(path: str | Path) -> str:
    """Read a small file that is UTF-8 or has a byte-order mark, converting its line endings to LF."""
    with open_source(path) as source:
        return "".join(TextFile.from_source(source).iter_lines())


class LinesTable(FileTable):
    """Plain text with one row per line."""

    is_text_only = True

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.source)
        self._file, self.columns = file, (TEXT_COLUMN,)
        self.row_count = sum(1 for _ in self.iter_rows())

    def iter_rows(self) -> Iterator[Row]:
        self._check_file_unchanged()
        with closing(self._file.iter_lines()) as lines:
            records = (() if line == "\n" else (line,) for line in dropwhile(str.isspace, lines))
            for record in drop_trailing_blanks(records):
                yield {TEXT_COLUMN: record[0].removesuffix("\n") if record else ""}
