import csv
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
    (CLEAN.replace(",-0.5", ""), "line 3, column 'red': the cell is empty"),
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
    (CLEAN.replace("red\n", "red\n,g,share\n"), "line 2, column 'mass': 'g' is not a number"),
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
