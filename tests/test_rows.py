import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cite_megatron.errors import InputError
from cite_megatron.tables.json_values import json_values
from cite_megatron.tables.rows import rows
from cite_megatron.tables.streams import open_streams

ROWS = [{"first": "1", "second": "é, b"}, {"first": "2", "second": "c"}]
FORMS = {
    "csv": ('first,second\r\n1,"é, b"\r\n\r\n2,c\r\n', "line 4"),
    "tsv with a title": ("My pairs\nfirst\tsecond\n1\té, b\n2\tc", "line 4"),
    "lines": ("\n".join(map(json.dumps, ROWS)), "line 2"),
    "array": (json.dumps(ROWS), "line 1, item 2"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("saved", [str.encode, lambda text: gzip.compress(text.encode("utf-8-sig"))])
def test_every_form_gives_the_same_rows_whatever_its_name(tmp_path, form, saved):
    (file := tmp_path / "rows.dat").write_bytes(saved(FORMS[form][0]))
    places, found = zip(*rows(file, lambda names: "second" in names), strict=True)
    assert list(found) == ROWS and places[1] == f"{file}, {FORMS[form][1]}"


def test_parquet_gives_one_column_or_all(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), file := tmp_path / "rows.dat")
    assert list(rows(file, only="first"))[1] == (f"{file}, row 2", {"first": "2"})
    assert [row for _, row in rows(file, only="third")] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,a\n1,2", "two columns"), ('{"a": 1}\n7', "line 2: is not"), ('[{"a": 1},\n{"a" 2}]', "line 2: not")],
)
def test_a_bad_row_is_named(tmp_path, text, message):
    (tmp_path / "rows").write_text(text)
    with pytest.raises(InputError, match=message):
        list(rows(tmp_path / "rows"))


def test_a_bad_line_may_be_left_out_and_a_broken_array_may_not(tmp_path):
    def read(text):
        (tmp_path / "rows").write_text(text)
        streams = open_streams(tmp_path / "rows")
        return [value for stream in streams for *_, value in json_values(stream, lambda place, cause: None)]

    assert read('{"a": 1}\n[INFO] done\n{"a" 2}\n{"a": 3}') == [{"a": 1}, {"a": 3}]
    with pytest.raises(InputError, match="line 2: not valid JSON"):
        read('[\n {"a" 1},\n {"a": 2}\n]')
