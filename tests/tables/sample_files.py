"""One table in several formats, and a builder for workbooks."""

import io

import openpyxl

EXPECTED_ROWS = [{"id": "007", "body": "Très déçu, où est le café?"}, {"id": "2", "body": "It's late; help"}]
COMMA_TEXT = 'id,body\n007,"Très déçu, où est le café?"\n2,It\'s late; help\n'
SEMICOLON_TEXT = 'id;body\n007;Très déçu, où est le café?\n2;"It\'s late; help"\n'
TAB_TEXT = "id\tbody\n007\tTrès déçu, où est le café?\n2\tIt's late; help\n"


def build_workbook(hidden_sheets=(), **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        if name in hidden_sheets:
            sheet.sheet_state = "hidden"
    workbook.active = len(sheets) - 1
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()
