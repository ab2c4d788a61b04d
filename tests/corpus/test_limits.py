"""Input past a limit is refused in one line, under a memory cap; changed input is read or refused."""

import gzip
import resource

import pyarrow as pa

from cite_megatron.tables import streams
from tests.corpus import fuzzing
from tests.corpus.made_files import article, full_text, gzipped, pubmed, tar, write
from tests.corpus.test_formats import parquet, zipped

MIB = 1 << 20


def endless(start, unit, mib=120):
    """By default it stops just short of the limit on inflation, so only the record's own limit is met."""
    return gzipped(start) + gzipped(unit * (MIB // len(unit))) * mib


def test_limits_hold_under_a_memory_cap(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # the default reserves 1 GiB, unused
    in_pubmed, in_jats = pubmed(article(1, "@")).partition("@")[0], full_text(1, "<p>@").partition("@")[0]
    one_text_in_every_row = pa.DictionaryArray.from_arrays([0] * 5000, ["a" * MIB])
    cases = {
        "record.xml": (endless(in_pubmed, "a"), "the next record is over 32 MiB"),
        "comment.xml": (endless(in_pubmed + "<!--", "</PubmedArticle>"), "the next record is over 32 MiB"),
        "deep.xml": (pubmed(article(1, "<i>" * 100_000 + "</i>" * 100_000)), "nested more than 200 deep"),
        "text.nxml": (endless(in_jats, "a"), "an article is over 32 MiB"),
        "tags.nxml": (endless(in_jats, "<i>"), "2,000,000 tags"),
        "deep.nxml": (full_text(1, "<p>" + "<b>" * 100_000 + "</b>" * 100_000 + "</p>"), "nested more than"),
        "text.jsonl": (endless('{"id": 1, "text": "', "a"), "an object is over 32 MiB"),
        "deep.jsonl": (endless('{"id": ', "["), "nested too deeply"),
        "line.csv": (endless("id,abstract\n1,", "a"), "longer than 33,554,432 characters"),
        "wide.csv": ("a," * MIB, "papers need an id and an abstract"),
        "quote.csv": (endless('id,abstract\n1,"', "a" * 999 + "\n"), "longer than 33,554,432 characters"),
        "record.nbib": (endless("PMID- 1\nAB  - ", " " * 999 + "a\n"), "the record is over 32 MiB"),
        "empty rows.csv": (endless("id,abstract\n1,A.\n", "\n", mib=2048), "inflates"),
        "repeats.parquet": (
            parquet(pa.table({"id": range(5000), "text": one_text_in_every_row})),
            "inflates",
        ),
    }
    for name, (content, _) in cases.items():
        write(tmp_path / "in" / name, content)

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * MIB, 1024 * MIB))

    arguments = ["ingest", tmp_path / "in", "--output", tmp_path / "corpus", "--workers", 1]
    lines = cli(*arguments, fails=True, preexec_fn=cap_memory).stderr.splitlines()
    for name, (_, cause) in cases.items():
        assert any(f"/{name}" in line and cause in line for line in lines), (name, lines)


def test_a_file_that_inflates_too_far_is_refused(read, refusal, monkeypatch):
    monkeypatch.setattr(streams, "ALWAYS_ALLOWED_BYTES", MIB)
    xml = pubmed(article(1), " " * 4 * MIB)
    assert read(xml).texts == {"1": "Paper 1."}
    inner = gzip.compress(xml.encode())
    for packed in (inner, zipped({"a.xml": xml}), gzipped(tar({"a.xml.gz": inner}))):
        assert "inflates to over 200 times its size" in refusal(packed)


def test_changed_inputs_are_read_or_refused(tmp_path):
    outcomes = [fuzzing.is_read(seed, tmp_path) for seed in range(1500)]
    assert min(outcomes.count(True), outcomes.count(False)) > 100


def test_a_files_control_characters_stay_out_of_messages(refusal):
    assert r"a\x1b[2J\n.xml: is empty" in refusal(tar({"a\x1b[2J\n.xml": ""}))
