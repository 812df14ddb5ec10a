"""Numbers as people type them into a widget's field."""

import pytest

from tunebook.typed_numbers import decimals, whole_number, whole_numbers

SAVED = {0, 250, 500, 750, 1000, 1250, 1500}


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        ("", (), []),
        ("0-3", (), [0, 1, 2, 3]),
        ("7,0 - 1; 3..2 8 to 9, 4\u20135", (), [7, 0, 1, 3, 2, 8, 9, 4, 5]),
        ("1,2,3", (), [1, 2, 3]),
        ("0,100", (), [0, 100]),
        ("1,000, 2 000 3_000 1,000,500", (), [1000, 2000, 3000, 1_000_500]),
        ("1,000", SAVED, [1000]),
        ("1,500", SAVED, [1500]),
        ("250,500", SAVED, [250, 500]),
        ("250 500", SAVED, [250, 500]),
        ("500,1,000", SAVED, [500, 1000]),
        ("600-1,300", SAVED, [750, 1000, 1250]),
        ("0-99,999,999", SAVED, sorted(SAVED)),
    ],
)
def test_lists_ranges_and_thousands_are_read_as_they_are_meant(text, choices, expected):
    assert whole_numbers(text, 100, choices) == expected


def test_a_range_of_decimals_has_five_and_a_minus_sign_is_no_range():
    assert decimals("0-1") == [0, 0.25, 0.5, 0.75, 1]
    assert decimals("-1 to 1") == decimals("-1-1") == [-1, -0.5, 0, 0.5, 1]
    assert decimals("1 -1, 1e-2 0,0.5,1 2,3,4") == [1, -1, 0.01, 0, 0.5, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (whole_number, "0,001", "not a whole number"),
        (whole_number, "9" * 5000, "too large"),
        (lambda text: whole_numbers(text, 100), "100,200", "write “100200” or “100, 200”"),
        (lambda text: whole_numbers(text, 100), "0-100", "more than 100 numbers"),
        (lambda text: whole_numbers(text, 100), "1-2-3", "not a range with two ends"),
        (lambda text: whole_numbers(text, 100), "1-", "not a range with two ends"),
        (lambda text: whole_numbers(text, 100), "1 -2", "“-2” is not a whole number"),
        (decimals, "0,5", "write “0.5” or “0, 5”"),
        (decimals, "nan", "“nan” is not a number"),
    ],
)
def test_what_is_unclear_is_refused_and_not_guessed(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
