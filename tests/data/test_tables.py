import csv
import gzip
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

CLEAN = "fruit,mass,red\npêche,1234.5,0.25\nbanana,120,-0.5\npêche,98,0.75\n"
X, Y = [[1234.5, 0.25], [120, -0.5], [98, 0.75]], [1, 0, 1]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "fruit.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return jf.datasets.table(path, **options)

    return read


SAME_TABLE = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "spaces round cells": CLEAN.replace(",", " , "),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u00a0234"),
    "typographic minus": CLEAN.replace("-", "−"),
    "exponent": EUROPEAN.replace("0,25", "2,5E-01"),
    "all quoted": re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "separate accent": CLEAN.replace("ê", "e\u0302", 1),
    "title": "Harvest, autumn\n\n" + CLEAN,
    "padded title": "Harvest 2020,,\n,,\n" + CLEAN,
    "title with another separator": "Harvest, in 2020, autumn\n" + EUROPEAN,
    "comments": "# by: farm, field, row\n# year: 2020\n" + CLEAN,
    "header as a comment": "# " + CLEAN,
    "details that name the target": "Target,fruit\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "group names": "What,Measures,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n \t\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators on data only": CLEAN.replace("5\n", "5,,,\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "row numbers": "".join(f"{n},{line}\n" for n, line in zip(["", 0, 1, 2], CLEAN.splitlines())),
    "empty columns between": CLEAN.replace(",", ",,"),
    "a row of units": CLEAN.replace("red\n", "red\n,kg/m3,%\n"),
    "NumPy's header": "# " + CLEAN.replace(",", " "),
    "MATLAB's header": "% A title, of any length\n% " + CLEAN.replace(",", "  "),
    "a title above spaces": "The harvest of this year\n" + CLEAN.replace(",", " "),
    "comments among the rows": CLEAN.replace("banana", "# the next day\nbanana"),
    "spaces and tabs": CLEAN.replace(",", "\t").replace("5\t0", "5  0"),
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "R's table": '"fruit" "mass" "red"\n"a" "pêche" 1234.5 0.25\n"b" banana 120 -0.5\n"c" "pêche" 98 0.75\n',
    "R's CSV": "".join(f'"{n}",{line}\n' for n, line in zip(["", 7, 3, 9], CLEAN.splitlines())),
    "letter case": CLEAN.replace("fruit,mass,red", "FRUIT,Mass ,Red"),
}


@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    data = read(content, target="fruit")
    assert (data[0].tolist(), data[1].tolist(), data.classes) == (X, Y, ("banana", "pêche"))
    assert (data[0].dtype, data[1].dtype) == (np.float32, np.int32)
    assert read(content).to_numpy().tolist() == [[data.classes[y], *x] for x, y in zip(X, Y)]


LONG = "a;b\n" + "1;2\n" * 300
FAULTS = [
    (CLEAN.replace("120", ""), "line 3, column 'mass': the cell is empty"),
    (CLEAN.replace(",-0.5", ""), "line 3 has 2 cells, but there are 3 columns"),
    (CLEAN.replace("banana", " "), "line 3, column 'fruit': the cell is empty"),
    (CLEAN.replace("banana", "N/A"), "line 3, column 'fruit': 'N/A' marks a missing value"),
    (CLEAN.replace("1234.5,0.25", "n/a,n/a"), "line 2, column 'mass': 'n/a' is not a number"),
    (CLEAN.replace("120", "NaN"), "line 3, column 'mass': 'NaN' is not a number"),
    (CLEAN.replace("120", "1_20"), "line 3, column 'mass': '1_20' is not a number"),
    (CLEAN.replace("120", "10²"), "line 3, column 'mass': '10²' is not a number"),
    (CLEAN.replace("120", "1e39"), "line 3, column 'mass': '1e+39' is too large"),
    (CLEAN.replace("120", "12\x000"), "line 3 holds a NUL"),
    ("Title\n\n" + CLEAN.replace("banana", '\n"ban\nana"').replace("98", "x"), "line 8, column 'mass'"),
    (CLEAN.replace("0.75", "0,75"), "line 4 has 4 cells, but there are 3 columns"),
    (CLEAN.replace(".", ","), "line 2 has 5 cells, but there are 3 columns"),
    (CLEAN + "x,1,2\n" * 200 + "x,1,2,3\n", "line 205 has 4 cells"),
    (CLEAN + "x,1,2\n" * 200 + "x,1,2,,,,3\n", "line 205 has 7 cells"),
    (CLEAN.replace("pêche", '"pêche'), "line 2 has a quotation mark"),
    (CLEAN.replace("banana", '"banana'), "line 3 has a quotation mark"),
    (EUROPEAN.replace("0,75", "0.75"), "line 4, column 'red': '0.75' is not a number where the decimal mark"),
    ("fruit;mass\nx;1.200\ny;98\n", "line 2, column 'mass': '1.200' may have a decimal mark or a thousands"),
    (
        'fruit,mass\nx,98\ny,"1,200"\n',
        "line 3, column 'mass': '1,200' may have a decimal mark or a thousands",
    ),
    (CLEAN.replace("banana", "Pêche"), "line 3, column 'fruit': 'Pêche' is spelt 'pêche' above"),
    (CLEAN + "Total,1452.5,0.5\n", "line 5 holds totals"),
    (CLEAN + "Average,484.2,0.17\n", "line 5 holds totals"),
    (CLEAN + "x,1,2\nall,1453.5,2.5\n", "line 6 holds totals"),
    (CLEAN.replace("red\n", "red\nkind,g,share\n"), "line 2, column 'mass': 'g' is not a number"),
    ("fruit  mass  red\nx  1  2\ny     3\n", "line 3 has 2 cells, but there are 3 columns"),
    ("fruit net mass red\nx 1 2\ny 3 4\n", "line 2 has 3 cells, but there are 4 columns"),
    ("fruit,mass\n1,2,5\n2,3,5\n3,4,5\n", "line 2 has 3 cells, but there are 2 columns"),
    (
        CLEAN.replace("1234.5,0.25", "OVL,Inf").replace("pêche", "", 1),
        "line 2, column 'mass': 'OVL' is not a number",
    ),
    ("# name: A\n# type: matrix\n# columns: 2\n 1 2\n 3 4\n", "line 4 holds numbers"),
    ('fruit "" red\nx 1 2\ny 3 4\n', "the column at position 1 has no name"),
    (gzip.compress(CLEAN.encode()), "it is compressed"),
    (b"MATLAB 5.0 MAT-file\0", "it is a MATLAB file"),
    ("% toy\n@RELATION toy\n", "it is an ARFF file"),
    ('[{"fruit": 1}]', "it is JSON"),
    ("fruit,mass\n12 kg,1\n15 kg,2\n", "line 2, column 'fruit': '12 kg' is not a number"),
    ("fruit,mass\n12,1\nl5,2\n", "line 3, column 'fruit': 'l5' is not a number"),
    (CLEAN.replace("fruit", "kind"), "there is no column 'fruit'; the columns are ['kind', 'mass', 'red']"),
    (CLEAN.replace("red", "mass"), "2 columns are named 'mass'"),
    (CLEAN.replace("mass", ""), "the column at position 1 has no name"),
    (CLEAN.partition("\n")[2], "line 1 holds numbers"),
    ("fruit,mass\n", "it has no rows below the header"),
    ("fruit\nx\n", "there is no column for the features"),
    ("", "it is empty"),
    ("fruit,mass\nяблоко,1\n".encode("cp1251"), "pass an encoding="),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(read, content, message):
    with pytest.raises(ValueError, match=rf"fruit\.csv: .*{re.escape(message)}"):
        read(content, target="fruit")


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a;b\n1.200;2\n", {"decimal": ","}, [[1200, 2]]),
        ("a;b\n1.200;2\n", {"decimal": "."}, [[1.2, 2]]),
        ("a,b\n1.200,2\n", {}, [[1.2, 2]]),
        ("a;b\n1.200;0,5\n", {}, [[1200, 0.5]]),
        ("a;b\n1,200;0.5\n", {}, [[1200, 0.5]]),
        ("a;b;version\n1,200;0,5;1.1\n", {"features": ["b", "A"]}, [[0.5, 1.2]]),
        ("length, cm;width, cm\n1,5;2,5\n", {}, [[1.5, 2.5]]),
        ("a\n1,5\n2,25\n", {}, [[1.5], [2.25]]),
        ("a,\n1.5,\n", {}, [[1.5]]),
        ("my value\n1.5\n2\n", {}, [[1.5], [2]]),
        (",a\n0,7\n1,5\n", {}, [[7], [5]]),
        ("a,b\n1,5\n2,25\n", {}, [[1, 5], [2, 25]]),
        ("a,tags\n1,2;3;4;5\n", {"features": "a"}, [[1]]),
        ("1,5\n2,25\n", {"header": False}, [[1, 5], [2, 25]]),
        ("Yields\n2019,2020\n1,2\n", {"header": 2, "features": "2020"}, [[2]]),
        ("a:b\n1:2\n", {"separator": ":"}, [[1, 2]]),
        ("a,b\nkg,m\n1,2\nthe,very,end\n", {"skip": [2, 4]}, [[1, 2]]),
        ("a,A,note\n1,2,\n", {"features": ["A", 0]}, [[2, 1]]),
        ("a,b\nTRUE,1\n\nfalse,2\n", {"features": "a"}, [[1], [0]]),
        ("a,b\n0,1\n1,0\n1,1\n", {}, [[0, 1], [1, 0], [1, 1]]),
        ("a,b\nяблоко,1\n".encode("cp1251"), {"encoding": "cp1251"}, [["яблоко", 1]]),
        (LONG + "1,5;1.000\n", {}, [[1, 2]] * 300 + [[1.5, 1000]]),
        (
            "".join(f"gain {n};{n}\n" for n in range(60)) + LONG.replace("\n", ";3x\n"),
            {"features": "b"},
            [[2]] * 300,
        ),
        ("".join(f"gain {n};{n}\n" for n in range(60)) + "a;b;c\n" + "1;2;3\n" * 99, {}, [[1, 2, 3]] * 99),
        ("# name: x\n# type: matrix\n# rows: 2\n 1 2\n 3 4\n\n", {"header": False}, [[1, 2], [3, 4]]),
        ("1\t2\t3\n4\t\t5\t6\n7\t8\t9\n", {"header": False}, [[1, 2, 3], [4, 5, 6], [7, 8, 9]]),
        ('1   2\t"a b"\n3   4\t"c d e"\n', {"header": False}, [[1, 2, "a b"], [3, 4, "c d e"]]),
        ("1\t2\t\n3\t\t4\n5\t6\t\n7\t\t8\n", {"header": False, "features": 0}, [[1], [3], [5], [7]]),
        ('"a" "b"\n"1" 5 6\n"2" 8 9\n', {"features": 0}, [[5], [8]]),
        ("a,b\n1.0D+02,<=50K\n2.5D-01,>50K\n", {}, [[100, "<=50K"], [0.25, ">50K"]]),
        ("1,5 200,5\n3,5 400,25\n", {"header": False}, [[1.5, 200.5], [3.5, 400.25]]),
        ("time (s)  air speed (m/s)\n1  2\n", {"features": "air speed"}, [[2]]),
        ("what,n\n% fat,1\n#2,2\n", {"classes": True}, [["% fat", 1], ["#2", 2]]),
        (LONG + "3;4;;;;;\n", {}, [[1, 2]] * 300 + [[3, 4]]),
    ],
    ids=lambda value: repr(value)[:25],
)
def test_layouts_and_options(read, content, options, expected):
    assert read(content, **options).to_numpy().tolist() == expected


def test_numeric_targets_are_columns(read):
    data = read(CLEAN, features="mass", target="red")
    assert (data[1].tolist(), data.classes, data.features) == ([[0.25], [-0.5], [0.75]], (), ("mass",))
    assert read("1,2,3\n", header=False, target=[-1, 0])[1].tolist() == [[3, 1]]
    with pytest.raises(ValueError, match="'red' is both a feature and the target"):
        read(CLEAN, features=["mass", "red"], target="red")


@pytest.mark.parametrize(
    ("cells", "classes", "labels", "names"),
    [
        ("10 -2 10.0 9", True, [2, 0, 2, 1], ("-2", "9", "10")),
        ("True False", None, [1, 0], ("False", "True")),
        ("b10 b9 A", None, [2, 1, 0], ("A", "b9", "b10")),
        ("a A", True, [1, 0], ("A", "a")),
        ("a A NA", ["na", "c", "a"], [2, 2, 0], ("na", "c", "a")),
        ("2 1", [2, 1], [0, 1], ("2", "1")),
        ("01 02", ["02", "01"], [1, 0], ("02", "01")),
    ],
)
def test_classes(read, cells, classes, labels, names):
    data = read("x,y\n" + "".join(f"0,{cell}\n" for cell in cells.split()), target="y", classes=classes)
    assert (data[1].tolist(), data.classes) == (labels, names)


def test_text_in_a_frame_is_checked_too(read):
    assert read("photo,day\n1.jpg,01.02.2020\n").to_numpy().tolist() == [["1.jpg", "01.02.2020"]]
    with pytest.raises(ValueError, match="line 3, column 'letter': 'A' is spelt 'a' above"):
        read("letter,n\na,1\nA,2\n")
    assert read("letter,n\na,1\nA,2\n7,3\n", classes=True).to_numpy().tolist() == [
        ["a", 1],
        ["A", 2],
        ["7", 3],
    ]


def test_numbers_stay_numbers_beside_text_that_is_taken_as_written(read):
    assert read('code,n\n7,"1,200.5"\nb,2\n', classes=True).to_numpy().tolist() == [["7", 1200.5], ["b", 2]]


def test_a_very_wide_table(read):
    numbers = np.arange(8 * 1500).reshape(8, -1)
    text = pd.DataFrame(numbers).add_prefix("p").to_csv(index=False).replace("\n", ",,,\n")
    np.testing.assert_array_equal(read("note\n" * 30 + text, target=0)[0], numbers[:, 1:])


def test_a_class_outside_the_given_ones_is_named(read):
    with pytest.raises(ValueError, match="line 3, column 'fruit': 'banana' is not among"):
        read(CLEAN, target="fruit", classes=["pêche"])


@given(
    st.integers(2, 4).flatmap(
        lambda width: st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * width), min_size=1, max_size=4)
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_pandas_writes_is_read_back(read, rows, separator, decimal, quoting, encoding):
    frame = pd.DataFrame(rows).add_prefix("µ")
    text = frame.to_csv(sep=separator, decimal=decimal, quoting=quoting, float_format="%.9e")
    result = read(text.encode(encoding))
    assert list(result) == list(frame)
    np.testing.assert_array_equal(result.to_numpy(np.float32), frame.to_numpy(np.float32))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.CSV.XZ", "t.xlsx"])
def test_archives_and_workbooks(name, tmp_path):
    frame = pd.DataFrame(
        {"fruit": ["pêche", "banana", "pêche"], "mass": np.array(X)[:, 0], "red": np.array(X)[:, 1]}
    )
    if name.endswith("xlsx"):
        frame.to_excel(tmp_path / name, index=False, startrow=2, startcol=1)
    else:
        frame.to_csv(tmp_path / name, index=False)
    x, y = jf.datasets.table(tmp_path / name, target="fruit")
    assert (x.tolist(), y.tolist()) == (X, Y)


def test_one_of_several_sheets_must_be_chosen(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        for name, value in ("May", 1), ("June", 2):
            pd.DataFrame({"a": [value], "b": [0.125]}).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(ValueError, match=r"the sheets \['May', 'June'\]"):
        jf.datasets.table(path)
    assert jf.datasets.table(path, sheet="June").to_numpy().tolist() == [[2, 0.125]]


def test_a_formula_without_its_result_is_no_gap(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx", engine="openpyxl") as book:
        for name, value in ("sums", "=A2*2"), ("plain", 4):
            pd.DataFrame({"a": [2, 3], "b": [value, 6]}).to_excel(book, sheet_name=name, index=False)
    for sheet in "sums", 0:
        with pytest.raises(ValueError, match="cell B2 holds a formula without its result"):
            jf.datasets.table(path, sheet=sheet)
    assert jf.datasets.table(path, sheet=1).to_numpy().tolist() == [[2, 4], [3, 6]]


def test_a_title_as_wide_as_the_table_is_named_as_a_cause(read):
    text = "Pump test, March\nflow,head\n1,2\n2,3.5\n"
    with pytest.raises(ValueError, match="below a title, pass header=2"):
        read(text)
    assert read(text, header=2).to_dict("list") == {"flow": [1, 2], "head": [2, 3.5]}


def test_a_block_of_settings_above_two_columns_is_passed_over(read):
    assert read("Device,X1\nDate,2024\n\na,b\n1,2\n3,4\n").to_dict("list") == {"a": [1, 3], "b": [2, 4]}
    assert read("a,b\n\nm,kg\n1,2\n3,4\n").to_dict("list") == {"a": [1, 3], "b": [2, 4]}
    with pytest.raises(ValueError, match="line 4, column 'a': 'c' is not a number"):
        read("a,b\n1,2\n\nc,d\n3,4\n5,6\n")


def test_what_would_be_dropped_or_ignored_is_refused(read):
    with pytest.raises(ValueError, match="position 0 has no name"):
        read(",a\n0.5,2\n1.5,4\n")
    with pytest.raises(ValueError, match="a dict isn't taken"):
        read("a,b\n-200,1\n", missing={"a": -200})


@pytest.mark.parametrize("typed, decimal", [("3,5", None), ("3,5", ","), ("3.5", None), (3.5, ",")])
def test_a_workbook_s_numbers_don_t_depend_on_a_decimal_mark(typed, decimal, tmp_path):
    pd.DataFrame({"a": [1, typed], "b": [1.234, 2.345]}).to_excel(path := tmp_path / "t.xlsx", index=False)
    assert jf.datasets.table(path, decimal=decimal).to_dict("list") == {"a": [1, 3.5], "b": [1.234, 2.345]}


def test_gaps_and_their_markers(read):
    text = "a;b;land;y\n1,5;-200,0;NA;1\n;?;;2\nNA;3;?;3\n"
    expected = [[1.5, np.nan], [np.nan, np.nan], [np.nan, 3]]
    frame = read(text, missing=["?", -200])
    np.testing.assert_array_equal(frame[["a", "b"]], expected)
    assert frame["land"].fillna("gap").tolist() == ["NA", "gap", "gap"]
    np.testing.assert_array_equal(
        read(text, features=["a", "b"], target="y", missing=["?", -200])[0], expected
    )
    with pytest.raises(ValueError, match=r"line 3, column 'b': '\?' is not a number.*missing="):
        read(text)
    with pytest.raises(ValueError, match="line 3, column 'a': the cell is empty"):
        read(text, features="y", target="a", missing="")


def test_tickets_are_text_though_some_are_numbers(read):
    tickets = ["A/5 21171", "113803", "PC 17599", "373450", "STON/O2. 3101282"]
    assert read("n,ticket\n" + "".join(f"1,{one}\n" for one in tickets))["ticket"].tolist() == tickets


def test_units_and_float64(read):
    text = "time,flow\n[s],[m3/h]\n1700000000.25,1e39\n"
    assert read(text).attrs["units"] == {"time": "s", "flow": "m3/h"}
    assert np.hstack(read(text, target="flow", dtype=np.float64)).tolist() == [[1700000000.25, 1e39]]
