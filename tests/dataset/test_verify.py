"""`verify` passes a sound dataset, and finds each kind of fault that is planted in a build."""

import numpy as np
import pytest

from cite_megatron.dataset import build as build_module
from cite_megatron.dataset.pairs.draws import Draws
from cite_megatron.dataset.store import writer
from cite_megatron.dataset.tokens.composer import Composer
from cite_megatron.dataset.tokens.samples import Samples, Split
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import CiteMegatronError
from tests.dataset import made


def test_a_sound_dataset_passes(build, corpus, tmp_path):
    (tmp_path / "ids.txt").write_text("1001\n")
    arms = ["aware", "unaware", "unlabelled", "topical"]
    folder = build(
        arms=arms,
        heldout_pairs=10,
        row_tokens=96,
        papers={"min_year": 2001},
        exclude=str(tmp_path / "ids.txt"),
    )
    assert "labels and tokens were not checked" in verify_dataset(folder)[-1]
    assert verify_dataset(folder, corpus, samples=None)[2:] == [
        "1,230 pairs agree with the citation graph",
        "so do the 15 pairs that are scored",
        "no training sample holds a held-out, excluded or filtered paper",
        "aware and unaware and unlabelled hold the same texts, the same number of times",
        "2,050 samples have the ids of their whole text",
    ]


def test_another_corpus_is_refused(build, tmp_path):
    with pytest.raises(CiteMegatronError, match="not built from this corpus"):
        verify_dataset(build(), made.write_corpus(tmp_path / "other", made.make_papers(20)))


def _everyone(draw):
    return lambda self, allowed, count, seed: draw(self, np.ones_like(allowed), count, seed)


def _earlier(spans):
    return None if spans is None else spans - 1


def _one_long_row(pack):
    return lambda lengths, *others: (pack(lengths, *others)[0], np.array([0, len(lengths)]))


def _other_texts(arm):
    def changed(self, which):
        samples = arm(self, which)
        return samples[np.arange(len(samples)).clip(1)] if which.name == "unaware" else samples

    return changed


@pytest.mark.parametrize(
    ("owner", "name", "plant", "message"),
    [
        (Draws, "unlinked", lambda _: Draws.linked, "label that the citation graph contradicts"),
        (Draws, "linked", lambda draw: lambda *given: draw(*given)[:, ::-1], "graph contradicts"),
        (Draws, "unlinked", lambda draw: lambda *given: draw(*given)[[0] * given[2]], "repeats an earlier"),
        (Draws, "unlinked", _everyone, "mixes held-out and training papers"),
        (build_module, "filter_papers", lambda _: lambda *_: np.ones(600, bool), "excluded or filtered out"),
        (writer, "pack_rows", _one_long_row, "row 0 is empty or too long"),
        (Split, "arm", _other_texts, "not those of the other arms"),
        (Composer, "_between", lambda between: lambda *given: between(*given)[::-1], "not have the ids"),
        (Samples, "label_spans", lambda spans: lambda *given: _earlier(spans(*given)), "its labels where"),
    ],
)
def test_a_planted_fault_is_found(build, corpus, monkeypatch, owner, name, plant, message):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    monkeypatch.setattr(build_module, "find_fault", lambda *_: None)
    folder = build(papers={"min_year": 2001} if name == "filter_papers" else {})
    monkeypatch.undo()
    with pytest.raises(CiteMegatronError, match=message):
        verify_dataset(folder, corpus, samples=50)
