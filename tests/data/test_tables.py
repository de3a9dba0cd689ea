import numpy as np
import pandas as pd
import pytest

from riva_kit.data import text
from riva_kit.data.dataset import CellClass, Dataset
from riva_kit.data.tables import read_cells, read_columns, read_predictions, write_table
from riva_kit.messages import UserError
from tests.support import make_random_case

HEADER = "image_filename,x,y,width,height,class_name,class"
CLEAN = f"{HEADER}\nné 1.png,10.5,1000.25,100,100,ASCUS,3\nb_2.png,7,8,100,100,ASCH,6\n"
EXPECTED = [["né 1.png", 10.5, 1000.25, 100, 100, 3], ["b_2.png", 7, 8, 100, 100, 6]]
SEMICOLONS = CLEAN.replace(",", ";").replace("10.5", "10,5").replace("0.25", "0,25")


def write_csv(tmp_path, content):
    path = tmp_path / "cells.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


CSV_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": SEMICOLONS,
    "thousands commas": CLEAN.replace("1000.25", '"1,000.25"'),
    "thousands points": SEMICOLONS.replace("1000,25", "1.000,25"),
    "thousands spaces": SEMICOLONS.replace("1000,25", "1\u00a0000,25"),
    "separator hint": "sep=;\n" + SEMICOLONS,
    "index column": "".join(f"{i},{line}\n" for i, line in zip(["", 0, 1], CLEAN.splitlines(), strict=True)),
    "letter case": CLEAN.replace(HEADER, HEADER.upper()),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n   \n"),
    "title row": 'Cells of "batch 3, final\n\n' + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "float classes": CLEAN.replace(",3\n", ",3.0\n"),
    "class spellings": CLEAN.replace("ASCUS", "ASC-US").replace("ASCH", "asc-h"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "other order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
    "names but no ids": CLEAN.replace(",class\n", "\n").replace(",3\n", "\n").replace(",6\n", "\n"),
    "names as classes": CLEAN.replace("class_name,", "").replace(",3\n", "\n").replace(",6\n", "\n"),
    "directories": CLEAN.replace("né", "images/val/né").replace("b_2", "C:\\smears\\b_2"),
    "a field with no cells": CLEAN + "empty.png,,,,,,\n",
    "a field with no cells, as R writes it": CLEAN + "empty.png,NA,NA,NA,NA,NA,NA\n",
    "a missing name beside an id": CLEAN.replace("ASCH", "NA"),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_every_csv_variant_gives_the_same_table(tmp_path, content):
    assert read_cells(write_csv(tmp_path, content)).to_numpy().tolist() == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("ASCH,6", "HSIL,6"), "row 3: class_name HSIL contradicts class 6"),
        ("title\n\n" + CLEAN.replace("ASCH,6", "HSIL,6"), "row 5: class_name HSIL"),
        (CLEAN.replace("ASCH", "{AGC}"), "row 3: unknown class '{AGC}'"),
        (CLEAN.replace(",6\n", ",6.5\n"), "row 3: class is 6.5"),
        (CLEAN.replace("7,8", "7,"), "row 3: y is nan"),
        (CLEAN.replace("7,8", "seven,8"), "row 3: x is 'seven'"),
        (CLEAN.replace("7,8", '"1,007",8'), "row 3: x is '1,007', and its comma is ambiguous"),
        (f'{HEADER}\na.png,"1,007",8,100,100,NILM,0', "row 2: x is '1,007', and its comma is ambiguous"),
        (CLEAN.replace("10.5", "10,5"), "row 2: more values than columns"),
        (CLEAN.replace("10.5,1000.25", "10,5,1000,25"), "row 2"),
        (CLEAN.replace("8,100", "8,0"), "row 3: the box is 0 x 100"),
        (CLEAN.replace("b_2.png", ""), "row 3: image_filename is empty"),
        (CLEAN.replace("width", "w"), "lacks the column width"),
        (CLEAN.replace("class_name", "x"), "column x twice"),
        (CLEAN.partition("\n")[2], "no header row"),
        ("", "no header row"),
    ],
)
def test_an_invalid_file_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError) as error:
        read_cells(write_csv(tmp_path, content))
    assert message in str(error.value)


@pytest.mark.parametrize("column", ["class_name", "class"])
def test_classes_called_none_and_na_and_either_unicode_form_are_read(tmp_path, column):
    dataset = Dataset(tuple(map(CellClass, ["None", "NA", "null", "c\u00e9lula"])))
    rows = "".join(f"a.png,5,5,9,9,{name}\n" for name in ["NA", "None", "null", "ce\u0301lula", "c\u00e9lula"])
    path = write_csv(tmp_path, f"image_filename,x,y,width,height,{column}\n{rows}")
    assert read_cells(path, dataset)["class"].tolist() == [1, 0, 2, 3, 3]


def test_formulas_are_escaped_and_round_trip(tmp_path):
    names = ["=1+1", "+a", "-1", "@a", "\t=1", "'=1", "'a", "a=b"]
    write_table(pd.DataFrame({"image_filename": names, "x": -1.5, "class_name": names, "=a": 0}), tmp_path / "t.csv")
    header, *rows = (line.split(",") for line in (tmp_path / "t.csv").read_text().splitlines())
    escaped = ["'=1+1", "'+a", "'-1", "'@a", "'\t=1", "''=1", "'a", "a=b"]
    assert (header[-1], rows) == ("'=a", [[name, "-1.5", name, "0"] for name in escaped])
    assert read_columns(tmp_path / "t.csv", []).to_numpy().tolist() == [[name, -1.5, name] for name in names]


def test_unknown_columns_are_kept_as_text_on_request(tmp_path):
    table = read_columns(write_csv(tmp_path, ",x,Cell Type,a,a\n0,1,NA,2,3\n1,2,07,2,3"), [], keep_unknown=True)
    assert table.to_dict("list") == {"x": [1, 2], "other:cell_type": ["NA", "07"]}


def test_an_oversized_file_is_rejected_before_reading(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(text.MAX_TEXT_MB * 1_000_000 + 1)
    with pytest.raises(UserError, match="larger than the limit"):
        read_cells(path)


@pytest.mark.parametrize("seed", range(12))
def test_every_pandas_csv_dialect_round_trips(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = make_random_case(seed, fields=2)[0]
    separator, decimal = [(",", "."), (";", ","), (";", "."), ("\t", ",")][seed % 4]
    shuffled = table[rng.permutation(table.columns)]
    shuffled.to_csv(tmp_path / "p.csv", sep=separator, decimal=decimal, index=seed % 2 == 0, quoting=seed % 3)
    pd.testing.assert_frame_equal(read_predictions(tmp_path / "p.csv").reset_index(drop=True), table)
