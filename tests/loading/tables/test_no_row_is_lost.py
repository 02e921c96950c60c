import bz2
import gzip
import io
import lzma
import random
import warnings

import numpy as np
import pandas as pd
import pytest

import torchstress as ts
from torchstress.loading.tables.read import read_cells, read_table

ROWS = [f"{at % 2}\t{at}\tmessage {at}" for at in range(120)]


def saved(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def messages(**changed):
    return "\n".join(["label\tlength\ttext", *(changed.get(f"row{at}", row) for at, row in enumerate(ROWS))]) + "\n"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"row99": '1\t9\t"free prize'}, r"line 101\b.* not closed"),
        ({"row9": '1\t9\t"free prize', "row90": '0\t9\ta disk of 5"'}, "line 11 is closed only on line 92"),
        ({"row9": '1\t9\t"free', "row10": '0\t9\t"yes" he said'}, "line 11 is closed only on line 12"),
        ({"row99": "1\t9\ta\tb"}, "line 101: 4 values for 3"),
        ({"row99": "1\t9\ta" + "\tb" * 99}, "line 101, saw 102"),
        ({"row99": "1\t10\N{SUPERSCRIPT TWO}\ta"}, "line 101 has '10\N{SUPERSCRIPT TWO}'"),
        ({"row50": "\0" * 40}, "damaged"),
    ],
)
def test_rows_that_would_be_lost_or_misread_are_refused(tmp_path, changed, message):
    with pytest.raises(ts.InputError, match=message):
        read_table(saved(tmp_path, messages(**changed)), label="label", drop="text")


def test_honest_quotes_and_late_empty_cells_are_read(tmp_path):
    text = messages(row3='1\t3\t"free" prize', row5='1\t5\t"Dear\tall,\tdo\nread\tall\tof it"', row99="1\t99\ta\t\t")
    table = read_table(saved(tmp_path, text), label="label")
    assert table["length"].tolist() == list(range(120))
    assert table["text"][[3, 5]].tolist() == ["free prize", "Dear\tall,\tdo\nread\tall\tof it"]
    assert read_cells(saved(tmp_path, text)).index[[0, 4, 6, -1]].tolist() == [2, 6, 9, 122]


def test_a_fence_is_a_row_like_any_other(tmp_path):
    table = read_table(saved(tmp_path, "text,a,label\nhi,1,0\n```ls```,2,1\n```,3,0\n"))
    assert table["text"].tolist() == ["hi", "```ls```", "```"]
    with pytest.raises(ts.InputError, match=r"first on line 5.* remove those rows"):
        read_table(saved(tmp_path, "```csv\ntext,a,label\nhi,1,0\nho,2,1\n```\n"))


def test_a_total_is_left_out_aloud(tmp_path):
    with pytest.warns(ts.TorchstressWarning, match="line 4: the row 'Total' was taken for a total"):
        assert read_table(saved(tmp_path, "name,n,label\na,1,0\nb,2,1\nTotal,3,\n"))["n"].tolist() == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_accents_survive_every_usual_encoding(tmp_path, encoding):
    table = read_table(saved(tmp_path, "Größe,label\n1,bénin\n2,5 €\n".encode(encoding)))
    assert table.to_dict("list") == {"Größe": [1, 2], "label": ["bénin", "5 €"]}


def test_cells_stay_as_written(tmp_path):
    assert read_cells(saved(tmp_path, "id,n\n007, 1.50\n\n,NA\n")).to_dict("index") == {
        2: {"id": "007", "n": "1.50"},
        4: {"id": "", "n": "NA"},
    }
    assert read_cells(saved(tmp_path, "File\na.png\nb.png\n"), ["file"])["File"].tolist() == ["a.png", "b.png"]
    parquet = pd.DataFrame({"id": ["007", None], "n": [1, 2]}).to_parquet()
    assert read_cells(saved(tmp_path, parquet)).to_numpy().tolist() == [["007", "1"], ["", "2"]]


@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), ("\t", "."), (";", ",")])
def test_every_digit_of_a_float_is_kept(tmp_path, separator, decimal):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.normal(size=300) * 10.0 ** rng.integers(-30, 9, 300), "b": rng.integers(0, 2**62, 300)}
    )
    assert read_table(saved(tmp_path, table.to_csv(sep=separator, decimal=decimal))).equals(table)


def test_stray_signs_never_cost_a_row(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(150):
        separator = rng.choice(",;\t")
        rows = [[f"w{at}", str(at), f"{at}.5", rng.choice(["spam", "ham"])] for at in range(rng.choice([6, 70]))]
        for _ in range(rng.randint(1, 3)):
            row, column = rng.choice(rows), rng.randrange(4)
            sign = rng.choice(['"', '"', '"', separator, "```", "#", "\0", "\\", "\x1a", "\ufeff", " "])
            row[column] = rng.choice([sign + row[column], row[column] + sign])
        text = "\n".join(separator.join(row) for row in [["text", "n", "x", "label"], *rows])
        try:
            with warnings.catch_warnings(action="ignore"):
                table = read_table(saved(tmp_path, text), label="label", drop=rng.choice([[], ["text"]]))
        except ts.InputError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert len(table) == len(rows), text
    assert outcomes == {"read", "refused"}


def checksummed_parquet(data):
    return pd.read_csv(io.BytesIO(data), sep="\t").to_parquet(write_page_checksum=True)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, checksummed_parquet])
def test_a_damaged_packed_table_is_whole_or_refused(tmp_path, pack):
    rng, data = random.Random(0), pack(messages().encode())
    whole = read_table(saved(tmp_path, data))
    for at in rng.sample(range(8, len(data)), 25):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]):
            try:
                table = read_table(saved(tmp_path, damaged))
            except ts.InputError:
                continue
            assert table.to_numpy().tolist() == whole.to_numpy().tolist()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_header_of_a_second_file_is_no_sample(tmp_path, mark):
    with pytest.raises(ts.InputError, match="line 4 repeats the column names"):
        read_table(saved(tmp_path, f"text,label\nhi,ham\nbuy,spam\n{mark}text,label\nbye,ham\n"), label="label")


def test_a_row_that_is_cut_short_is_not_one_with_missing_values(tmp_path):
    table = read_table(saved(tmp_path, "y,a,b\n0,1,2\n1,3,\n\n0,4,\n"), label="y", keep_missing=True)
    assert table["b"].isna().tolist() == [False, True, True]
    for text, line in (("y,a,b\n0,1,2\n1,3\n0,4,5\n", 3), ("y,a,b\n0,1,2\n1,3,4\n0,4", 4)):
        with pytest.raises(ts.InputError, match=f"line {line}: 2 values for 3"):
            read_table(saved(tmp_path, text), label="y", keep_missing=True)


def test_nuls_within_a_number_are_refused(tmp_path):
    with pytest.raises(ts.InputError, match="damaged"):
        read_table(saved(tmp_path, "n,label\n25\0\x003,ham\n7,spam\n"))


@pytest.mark.parametrize("last", ["Average,4,0.5", "Sum (4 rows),16,2", "sum,7,1"])
def test_a_full_last_row_that_may_be_a_total_is_refused(tmp_path, last):
    with pytest.raises(ts.InputError, match=r"line 6: .* may be a total. Remove it, or move it up"):
        read_table(saved(tmp_path, f"name,n,label\na,2,0\nb,3,1\nc,10,1\nd,1,0\n{last}\n"))
