import csv
import io

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

from jppv._cli.datafile import read_columns

CLEAN = "Schule,Größe,se\nJosé\N{RIGHT SINGLE QUOTATION MARK}s,1.5,2\nØst \N{EN DASH} €,-1200,0.25\n"
FORMS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\N{BYTE ORDER MARK}" + CLEAN).encode("utf-16-be"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308").replace("é", "e\u0301").encode(),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode("cp1252"),
    "Excel's hint": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "bars": CLEAN.replace(",", " | ").encode(),
    "other case": CLEAN.replace("Schule,Größe,se", "SCHULE,GRÖSSE,Se").encode(),
    "spaces": CLEAN.replace(",", " ,\N{NO-BREAK SPACE}").encode(),
    "a title": ('"Größe and se, by Schule",,\nMay 2020\n\n' + CLEAN).encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,\n \n")).encode(),
    "extra columns": CLEAN.replace("\n", ",x,\n").replace("2,x", '2,"two\nlines"').encode(),
    "row names from R": "".join(f'"{i or ""}",{line}\n' for i, line in enumerate(CLEAN.splitlines())).encode(),
    "thousands": CLEAN.replace("-1200", '"\N{MINUS SIGN}1,200"').replace("0.25", "2.5E-1").encode(),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("0.25", '"0,25"').encode(),
}


def read(tmp_path, content, *arguments):
    (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_columns(tmp_path / "data.csv", *arguments)


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(tmp_path, form):
    numbers, labels = read(tmp_path, FORMS[form], ["Größe", "se"], ["schule"])
    assert {name: list(x) for name, x in numbers.items()} == {"Größe": [1.5, -1200], "se": [2, 0.25]}
    assert labels == {"schule": ["José's", "Øst \N{EN DASH} €"]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("y\n1,5\n2\n", [1.5, 2]),
        ("  x    y\n  0  1.5\n  1 -2\n", [1.5, -2]),
        ("x;y\n0;1.200,5\n1;1.300\n", [1200.5, 1300]),
        ("x,y\n0,1.234\n", [1.234]),
        ("Y,y\n1,2\n", [2]),
        ("Y, 2020\nplot,y\n1,70\n", [70]),
        ("y,quality\n1,average\n2,good\n3,average\n", [1, 2, 3]),
        ('y,note\n1\n2,"rain, wind\nredo"\n', [1, 2]),
        ("x,y\n1,2,\n3,4\n", [2, 4]),
        (b"\xef\xbb\xbfy,note\n1,caf\xe9\n", [1]),
        ("y,town\n1,Zürich\n".encode("cp850"), [1]),
    ],
)
def test_what_the_rest_of_a_file_settles(tmp_path, content, expected):
    assert list(read(tmp_path, content, ["y"]).numbers["y"]) == expected


def test_a_lone_missing_value_is_no_empty_row(tmp_path):
    with pytest.raises(ValueError, match="line 3, column 'y': the cell is empty"):
        read(tmp_path, 'y\n1\n""\n3\n', ["y"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "UTF8"])
def test_a_named_encoding(tmp_path, encoding):
    assert read(tmp_path, "Größe\n2\n".encode(encoding), ["Größe"], [], encoding).numbers["Größe"] == 2


def test_other_code_pages(tmp_path):
    content = "школа;y\nпервая;1,5\n".encode("cp1251")  # noqa: RUF001
    assert read(tmp_path, content, ["y"]).numbers["y"] == 1.5
    assert read(tmp_path, content, ["y"], ["Школа"], "cp1251").labels == {"Школа": ["первая"]}
    with pytest.raises(ValueError, match="cannot be read as 'cyrilic'"):
        read(tmp_path, content, ["y"], [], "cyrilic")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("g,y,se\na,1,\n", "line 2, column 'se': the cell is empty"),
        ("g,y,se,w\na,1,2,5\nb,2,3\n", "line 3: 3 cells stand under 4"),
        ("g,y,se\n,1,2\n", "line 2, column 'g': the cell is empty"),
        ("title\n\ng,y,se\na,1,2\n\nb,NaN,2\n", "line 6, column 'y': 'NaN' is not a number"),
        ("g,y,se\na,12%,2\n", "'12%' is not a number"),
        ("g,y,se\na,1,2\ng,y,se\n", "line 3, column 'y': 'y' is not a number"),
        ("g;y;se\na;1.234;2\n", "line 2, column 'y': '1.234' could have a decimal mark or a thousands mark"),
        ('g,y,se\na,"1,234",2\n', "decimal mark or a thousands mark"),
        ("g;y;se\na;1.5;2,5\n", "column 'se': '2,5' has another decimal mark"),
        ("g,y,se\na,1,5,2\n", "line 2: 4 cells stand under 3"),
        ('g,y,se,note\na,1,2,"\nb,3,4,"\n', "line 2: a quotation mark opens a cell that swallows"),
        ('g,y,se,note\na,1,2,"tall\nb,3,4,\n', "line 2: a quotation mark opens a cell that swallows"),
        ("g,y,se\nEast,1,2\neast,1,2\n", "line 3, column 'g': 'east' differs from 'East' only in case"),
        ("g,y,se,y\na,1,2,3\n", "more than one column 'y'"),
        ("g,y,se\nA,1,2\nTotal,1,2\n", "line 3: the row 'Total' looks like a summary"),
        ("g,y,se,note\na,1,5,2,\nb,2,3,\n", "line 2: 5 cells stand under 4"),
        ("g\ty\tse\tw\na\t1.234\t12\t0,5\n", "decimal mark or a thousands mark"),
        ("g,y,se\na,1,2\nTotal (95% CI),1,2\n", "looks like a summary"),
        ("g,y,se\na,1,2\na Total,1,2\nb,1,2\n", "looks like a summary"),
        ("g,y,se\na,1,2\nOverall,1,2\n", "looks like a summary"),
        ("Trials of drug X, 2026;;\n;;\nStudy;Log OR;Std error\na;1;2\n", "choices are: Study, Log OR, Std error"),
        ("g,y,sd\nA,1,2\n", "Unknown column of .* 'se'.* g, y, sd"),
        ("g,y,se\n", "no rows"),
        ("", "empty"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\xff", "Save a spreadsheet as CSV"),
    ],
)
def test_files_that_cannot_be_read_safely(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, ["y", "se"], ["g"])


@settings(max_examples=200)
@given(
    rows=st.lists(
        st.tuples(st.text("abéüñåçœß€±µ°,;", min_size=1, max_size=6), st.floats(-1e9, 1e9)), min_size=1, max_size=6
    ),
    delimiter=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_no_file_is_misread(tmp_path, rows, delimiter, mark, encoding):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([("g", "y"), *((label, repr(value).replace(".", mark)) for label, value in rows)])
    content = text.getvalue().encode(encoding)
    # A few rare pairs of Windows-1252 are also UTF-8, and no reader can tell which was meant.
    assume(encoding != "cp1252" or content.isascii() or "\ufffd" in content.decode(errors="replace"))
    try:
        numbers, labels = read(tmp_path, content, ["y"], ["g"])
    except ValueError as error:
        assert "thousands mark" in str(error)
    else:
        np.testing.assert_array_equal(numbers["y"], [value for _, value in rows])
        assert labels["g"] == [label for label, _ in rows]
