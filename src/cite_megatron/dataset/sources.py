"""The texts that a sample can hold. Source n is paper n; passages are numbered after the papers."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cite_megatron._native.samples import first_words
from cite_megatron.corpus.inputs import is_result
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.columns import Strings, as_strings, buffers, joined, slices
from cite_megatron.dataset.template import Template

_COLUMNS = {"abstract": "text", "title": "title"}
_CHUNK_TEXTS = 1 << 15

Inputs = str | Path | Iterable[str | Path]


def paper_columns(template: Template) -> list[str]:
    return [_COLUMNS[name] for name in template.paper_parts()[1::2]]


def write_papers(template: Template, papers: pa.Table) -> Strings:
    """Each paper's text as it stands in every arm."""
    if template.paper == "{abstract}":
        texts = as_strings(papers["text"])
    else:
        parts = enumerate(template.paper_parts())
        filled = [as_strings(papers[_COLUMNS[part]]) if place % 2 else part for place, part in parts]
        texts = pc.ascii_trim_whitespace(joined(*filled))  # a title may be empty
    return cut_to_words(texts, template.max_words)


def cut_to_words(texts: Strings, max_words: int | None) -> Strings:
    return texts if max_words is None else slices(texts, 0, first_words(*buffers(texts), max_words))


class Sources:
    def __init__(self, corpus: Corpus, template: Template) -> None:
        self.corpus = corpus
        self.template = template

    @functools.cached_property
    def passage_links(self) -> np.ndarray:
        """(citing, cited) for each passage."""
        return np.column_stack(self.corpus.passages(["citing", "cited"]).columns).astype(np.int64)

    @functools.cached_property
    def _passage_texts(self) -> Strings:
        return as_strings(self.corpus.passages(["text"])["text"])

    def papers_of(self, sources: np.ndarray) -> np.ndarray:
        """The papers themselves, and for a passage the paper that it is from."""
        papers = sources.copy()
        passage = sources >= self.corpus.papers
        if passage.any():
            papers[passage] = self.passage_links[sources[passage] - self.corpus.papers, 0]
        return papers

    def ids(self, sources: np.ndarray) -> Strings:
        return as_strings(self.corpus.take(self.papers_of(sources), ["id"])["id"])

    def texts(self, sources: np.ndarray) -> Strings:
        passage = sources >= self.corpus.papers
        texts = write_papers(self.template, self.corpus.take(sources[~passage], paper_columns(self.template)))
        if not passage.any():
            return texts
        both = pa.concat_arrays([texts, self._passage_texts.take(sources[passage] - self.corpus.papers)])
        return both.take(np.argsort(np.argsort(passage, kind="stable")))

    def chunks(self, ascending: np.ndarray) -> Iterator[tuple[slice, Strings]]:
        """Any number of texts in bounded memory, with one pass over the corpus."""
        for start in range(0, len(ascending), _CHUNK_TEXTS):
            part = slice(start, start + _CHUNK_TEXTS)
            yield part, self.texts(ascending[part])


def open_corpus(inputs: Inputs, cache: Path, workers: int | None, scheduler: str | None = None) -> Corpus:
    """The folder that was named, or a corpus made from input files."""
    paths = [Path(path).expanduser() for path in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    if len(paths) == 1 and is_result(paths[0]):
        corpus = Corpus.open(paths[0])
        corpus.verify()
        return corpus
    from cite_megatron.corpus.ingest import cached_corpus  # a corpus needs none of the readers

    return cached_corpus(paths, cache, workers, scheduler)
