import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgen import ConfigError
from tensorgen.tables.delimited import read_csv

WESTERN = ["1002", "af", "José", "µV", "€", "½", "ÀÉ", "Ñandú", "™", "…"]
OTHERS = ["心房", "Привет", "😀", "Łódź"]
ENCODINGS = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16-le": b"",
    "utf-16-be": b"",
    "utf-16-le with a mark": codecs.BOM_UTF16_LE,
    "utf-16-be with a mark": codecs.BOM_UTF16_BE,
    "cp1252": b"",
}


def cells_of(path):
    return [row.cells for row in read_csv(str(path), lambda cells: cells[0] == "id").rows]


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(st.data())
def test_a_table_of_any_length_reads_the_same_in_each_documented_encoding(tmp_path_factory, encoding, data):
    words = st.sampled_from(WESTERN if encoding == "cp1252" else WESTERN + OTHERS)
    rows = [["id", "label"], *data.draw(st.lists(st.lists(words, min_size=2, max_size=2), max_size=4))]
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_bytes(ENCODINGS[encoding] + "\r\n".join(map(",".join, rows)).encode(encoding.split()[0]))
    assert cells_of(path) == rows


@pytest.mark.parametrize(
    "content",
    [
        "id,label\n1,af\n".encode("utf-32"),
        "id,label\n1,af\n".encode("utf-32-le"),
        "id,label\n1,、心房\n".encode("shift_jis"),
        b"PK\x03\x04\x14\x00\x06\x00",
        "id,label\n1,af\n".encode("utf-16")[:-1],
    ],
)
def test_anything_else_is_refused(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(ConfigError, match="is not text"):
        cells_of(tmp_path / "table.csv")


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE])
def test_an_empty_sheet_has_no_rows_whatever_mark_it_was_saved_with(tmp_path, mark):
    (tmp_path / "empty.csv").write_bytes(mark)
    assert cells_of(tmp_path / "empty.csv") == []
