"""Changes sound inputs at random. Each must then be read or refused in one line.

python -m tests.corpus.fuzzing FOLDER FIRST_SEED LAST_SEED    # a longer run than the test's
"""

import random
import sys
from pathlib import Path

from cite_megatron.corpus.batches import ReadOptions
from cite_megatron.corpus.inputs import InputFile
from cite_megatron.corpus.merge.parts import write_part
from cite_megatron.corpus.readers.formats import read_file
from cite_megatron.errors import CiteMegatronError
from tests.corpus.made_files import article, as_bytes, deletion, full_text, pubmed, tar, write, xref
from tests.corpus.test_formats import EDGE_FILES, MEDLINE, PAPER_FILES
from tests.corpus.test_pubmed import BOOK, MATHML

FULL_TEXT = full_text(
    1,
    f"<sec><title>A</title><p>So [{xref(1)}–{xref(3)}]. And<sup>{xref(2, '2-3')}</sup>.</p></sec>",
    [2, 3, 4],
)
INVERTED = (
    '{"id": "W1", "abstract_inverted_index": {"a": [0, 2], "b": [1]}, "mesh": [{"descriptor_name": "M"}]}'
)
SOUND = [
    *[(pubmed(article(1, f"10<sup>5</sup> é &amp; {MATHML}", [7]), BOOK, deletion(3)), False)] * 6,
    *[(FULL_TEXT, False)] * 6,
    *((content, False) for content in (MEDLINE, INVERTED, tar({"a.nxml": FULL_TEXT}), *PAPER_FILES.values())),
    *((content, True) for content in EDGE_FILES.values()),
]
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\xc3\r\n\t\"',;|<>&[]{}-0#\\ "),
    *(b"null", b"true", b"1e999", b"NaN", b"9" * 30, b"[]", b"{}", b"\\u0000", b"\\ud800", b"&#0;", b"<sup>"),
    *(b"<!--", b"<![CDATA[", b"</PubmedArticle>", "\ufeff".encode(), "\u00a0".encode(), "²".encode()),
]


def mutated(content, rng):
    data = bytearray(as_bytes(content))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        length = rng.choice([0, 1, 1, 2, 8, 40])
        same_length = rng.randbytes(len(data[at : at + length]))
        data[at : at + length] = rng.choice([b"", rng.choice(PIECES), data[other : other + 20], same_length])
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def is_read(seed, folder):
    rng = random.Random(seed)
    content, edges_only = rng.choice(SOUND)
    file = write(folder / "input", mutated(content, rng))
    try:
        batches = list(read_file(InputFile(file), ReadOptions(edges_only)))
    except CiteMegatronError as error:
        assert str(error).startswith(str(file)) and str(error).isprintable(), (seed, str(error))
        return False
    for table in (each for batch in batches for each in (batch.records, batch.passages) if each is not None):
        table.validate(full=True)
    write_part(folder / "part", batches, keep_retracted=False)
    return True


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            is_read(seed, Path(sys.argv[1]))
        except Exception as error:
            print(seed, repr(error)[:300], flush=True)
