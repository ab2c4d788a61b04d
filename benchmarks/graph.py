"""Times building the citation graph.

python benchmarks/graph.py scipy    # 100 million edges, beside scipy's COO to CSR
python benchmarks/graph.py full     # 40 million papers and 900 million edges; needs 15 GB of disk
python benchmarks/graph.py dois     # the same, where every paper has a DOI and every fourth a PMC id
python benchmarks/graph.py table    # reads 20 million edges from a zipped CSV, as NIH gives them
"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.sparse
from synthetic_bulk import write_synthetic_parts

from cite_megatron.corpus.batches import ReadOptions
from cite_megatron.corpus.files import OFFSETS, TARGETS
from cite_megatron.corpus.inputs import InputFile
from cite_megatron.corpus.merge.parts import Part, write_part
from cite_megatron.corpus.merge.write import merge_parts, write_graph
from cite_megatron.corpus.readers.formats import read_file
from cite_megatron.corpus.store import Corpus
from cite_megatron.folders.results import staged
from cite_megatron.workers import open_executor, worker_count

_BATCH_EDGES = 1 << 20


def beside_scipy(papers: int, edges: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    citing = rng.integers(0, papers, edges, np.uint32)
    steps = rng.integers(1, papers, edges, np.uint32)  # never 0, since scipy would keep a self-citation
    for order in ("in random order", "in order of citing paper"):
        cited = (citing + steps) % np.uint32(papers)
        print(f"{papers:,} papers, {edges:,} edges {order}")
        coo = scipy.sparse.coo_array(
            (np.ones(edges, bool), (citing.view(np.int32), cited.view(np.int32))), shape=(papers, papers)
        )
        start = time.perf_counter()
        expected = coo.tocsr()
        peer_seconds = time.perf_counter() - start
        print(f"{'scipy, in memory':>28} {peer_seconds:6.2f} s")
        for threads in sorted({1, worker_count(None)}):
            starts = range(0, edges, _BATCH_EDGES)
            batches = ((citing[at : at + _BATCH_EDGES], cited[at : at + _BATCH_EDGES]) for at in starts)
            start = time.perf_counter()
            write_graph(folder, np.arange(papers, dtype=np.uint64), batches, threads)
            seconds = time.perf_counter() - start
            print(
                f"{f'ours, to files, {threads} threads':>28} {seconds:6.2f} s {peer_seconds / seconds:5.1f} x"
            )
            for name, kind, wanted in (
                (OFFSETS, np.int64, expected.indptr),
                (TARGETS, np.uint32, expected.indices),
            ):
                if not np.array_equal(np.memmap(folder / name, kind, "r"), wanted):
                    raise SystemExit(f"{name} differs from scipy's")
                (folder / name).unlink()
        citing = np.repeat(np.arange(papers, dtype=np.uint32), np.bincount(citing, minlength=papers))


def merge(parts: list[Part], folder: Path) -> None:
    """What `ingest` does once its files are read: records to nodes, ids to edges, and the graph to disk."""
    start = time.perf_counter()
    with staged(folder, "corpus") as partial, open_executor(1) as executor:
        summary = merge_parts(parts, partial, {}, executor, worker_count(None))
    seconds = time.perf_counter() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{summary['papers']:,} papers, {summary['edges']:,} edges of {summary['references']['read']:,} read"
    )
    print(f"built in {seconds:.1f} s, with a peak of {peak_gb:.2f} GB")

    start = time.perf_counter()
    corpus = Corpus.open(folder)
    print(f"opened in {time.perf_counter() - start:.3f} s")
    start = time.perf_counter()
    corpus.verify()
    print(f"checksums verified in {time.perf_counter() - start:.1f} s", flush=True)


def full_size(papers: int, edges: int, folder: Path, dois: bool = False) -> None:
    # Some of the citations drawn are repeats.
    drawn = edges * 108 // 100
    parts = write_synthetic_parts(folder / "parts", papers, drawn, words=2, mesh_terms=0, dois=dois)
    # A process of its own, so that the peak is the build's alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(merge, parts, folder / "corpus").result()


def from_table(papers: int, edges: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    ends = rng.integers(30_000_000, 30_000_000 + papers, (2, edges))
    file = folder / "open_citation_collection.zip"
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("edges.csv", "w", force_zip64=True) as member,
    ):
        pyarrow.csv.write_csv(pa.table({"citing": np.sort(ends[0]), "referenced": ends[1]}), member)
    start = time.perf_counter()
    write_part(
        folder / "part", read_file(InputFile(file), ReadOptions(edges_only=True)), keep_retracted=False
    )
    seconds = time.perf_counter() - start
    print(f"{edges:,} edges read in {seconds:.1f} s: {edges / seconds / 1e6:.1f} million a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases: dict[str, tuple[Callable[[int, int, Path], None], int]] = {
        "scipy": (beside_scipy, 100),
        "full": (full_size, 900),
        "dois": (functools.partial(full_size, dois=True), 900),
        "table": (from_table, 20),
    }
    parser.add_argument("case", choices=cases)
    parser.add_argument("--edges", type=int, help="papers are in PubMed's proportion to them")
    options = parser.parse_args()
    run, millions = cases[options.case]
    edges = options.edges or millions * 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        run(edges * 2 // 45, edges, Path(folder))


if __name__ == "__main__":
    main()
