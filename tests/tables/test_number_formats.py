import pytest

from adjudge.tables.number_formats import format_number


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (2134, "00000", "02134"),
        (0.15, "0%", "15%"),
        (0.155, "0.0%", "15.5%"),
        (2.5, "0", "3"),
        (1234.5, "#,##0.00", "1,234.50"),
        (-1234.5, '"$"#,##0.00_);("$"#,##0.00)', "($1,234.50)"),
        (-5, "0.00", "-5.00"),
        (12, "#,##0.00\\ [$€-407]", "12.00 €"),
        (5550109999, "[<=9999999]###-####;(###) ###-####", "(555) 010-9999"),
        (1_500_000, '0.0,,"M"', "1.5M"),
        (1234.5, "0.00E+00", "1234.5"),
    ],
)
def test_number_format_matches_excel(value, number_format, expected):
    assert format_number(value, number_format) == expected
