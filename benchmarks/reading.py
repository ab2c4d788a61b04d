"""What the record of a model's reading costs at the paper's size, in CPU time and on disk.

    python benchmarks/reading.py [PAPERS]

Each generated paper has a PMID, a DOI, an abstract and a title. Reading them from a corpus is not timed.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from cite_megatron.dataset import identities
from cite_megatron.reading import READING_FILE, Reading

TITLE = "Levels of amyloid-beta and tau in the spinal fluid of patients with early disease: study {}."


@contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.process_time()
    yield
    print(f"{what}: {time.process_time() - began:.1f} s")


def main(papers: int) -> None:
    random = np.random.default_rng(0)
    pmids = (1 + random.choice(5 * papers, papers, replace=False)).astype(np.uint64)
    hashes = random.integers(1 << 63, 1 << 64, 3 * papers, np.uint64)
    titles = pa.chunked_array([[TITLE.format(number) for number in range(1 << 16)]])
    with timed("build: making the keys"):
        for _ in range(papers // len(titles)):
            identities._title_keys(titles)
        identities._lone(hashes[:papers])
        keys = identities.distinct(pmids, identities._shortened(hashes))
    with tempfile.TemporaryDirectory() as folder:
        with timed("train and export: writing the record"):
            manifest = {"reading": Reading(keys=keys).write(Path(folder))}
        with timed("eval: reading it, and looking up 10,000 papers"):
            found = Reading.read(Path(folder), manifest).has_read_ids(list(map(str, pmids[:10_000])))
        print(f"{found.sum():,} found; {(Path(folder) / READING_FILE).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8_000_000)
