"""What the corpus, the memory or the disk cannot give is refused before any paper is tokenised."""

import pytest

from cite_megatron.dataset import size
from cite_megatron.dataset.build import check_build
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.errors import InputError


@pytest.mark.parametrize(
    ("settings", "memory", "disk", "message"),
    [
        ({"tokens": "1.8B"}, 1e12, 1e12, r"at most --pairs \d+ \(about [\d,]+ tokens\), or set repeats"),
        ({"pairs": "1B"}, 1e9, 1e9, "corpus has at most"),
        ({"tokens": "900T", "repeats": True}, 1e9, 1e9, "over 1,000,000,000 pairs"),
        ({"pairs": "1B", "repeats": True}, 1e9, 1e15, r"279.4 GiB of memory.*at most --pairs 2\d{6}, or"),
        ({"pairs": "1M", "linked_share": 0}, 1e12, 1e12, "too dense"),
        ({"pairs": 9, "negatives": "matched"}, 1e5, 1e12, "lower matching.terms_per_paper"),
        ({"pairs": "1M", "repeats": True}, 1e12, 1e8, r"0.\d GiB of disk"),
    ],
)
def test_a_check_and_a_build_refuse_alike(
    build, corpus, byte_tokenizer, tmp_path, monkeypatch, settings, memory, disk, message
):
    monkeypatch.setattr(size, "free_memory_bytes", lambda: memory)
    monkeypatch.setattr(size, "free_disk_bytes", lambda _: disk)
    monkeypatch.setattr("cite_megatron.dataset.build._compose_exactly", None)
    with pytest.raises(InputError, match=message):
        check_build(corpus, BuildConfig(tokenizer=str(byte_tokenizer), **settings), tmp_path / "dataset")
    with pytest.raises(InputError, match=message):
        build(output=tmp_path / "dataset", **settings)
    assert not (tmp_path / "dataset").exists()


def test_short_samples_fit_where_full_rows_would_not(build, monkeypatch):
    monkeypatch.setattr(size, "free_disk_bytes", lambda _: 1e6)
    assert sum(file.stat().st_size for file in build().glob("*.bin")) < 1e6 < 400 * 4096
