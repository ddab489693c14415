"""Readers and writers for CSV, TSV, JSON, JSON Lines, Parquet, Excel and plain text."""

from adjudge.tables.base import Table as Table
from adjudge.tables.registry import FORMATS as FORMATS
from adjudge.tables.registry import open_table as open_table
from adjudge.tables.registry import write_table as write_table
from adjudge.tables.text import read_text as read_text
