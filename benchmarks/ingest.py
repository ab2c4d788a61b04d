"""Times `ingest` beside pubmed_parser and pubmedparser2 on one core, then on one core against two.

    python -m venv peers && peers/bin/pip install pubmed-parser==0.5.1 pubmedparser2==2.1.3
    python benchmarks/ingest.py --peers peers

The real files are the two in pubmed-parser's wheel, unless others are named.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_ARTICLE = "/PubmedArticle/MedlineCitation/Article"
_REFERENCE = "/PubmedArticle/PubmedData/ReferenceList/Reference"
# The fields that ingest keeps, as pubmedparser2's paths.
_STRUCTURE = {
    "root": "/PubmedArticleSet",
    "key": "/PubmedArticle/MedlineCitation/PMID",
    "Abstract": f"{_ARTICLE}/Abstract/AbstractText",
    "Title": f"{_ARTICLE}/ArticleTitle",
    "Year": f"{_ARTICLE}/Journal/JournalIssue/PubDate/Year",
    "Language": f"{_ARTICLE}/Language",
    "Type": f"{_ARTICLE}/PublicationTypeList/PublicationType",
    "Mesh": "/PubmedArticle/MedlineCitation/MeshHeadingList/MeshHeading/DescriptorName",
    "Reference": f"{_REFERENCE}/ArticleIdList/ArticleId/[@IdType='pubmed']",
}


def run_ingest(files: list[str], output: Path) -> None:
    from cite_megatron.corpus.ingest import ingest

    logging.disable(logging.WARNING)  # that the two real files are of different years
    ingest(files, output, workers=1)


def run_pubmed_parser(files: list[str], output: Path) -> None:
    import pubmed_parser

    for file in files:
        for _ in pubmed_parser.parse_medline_xml(file, reference_list=True):
            pass


def run_pubmedparser2(files: list[str], output: Path) -> None:
    import pubmedparser

    pubmedparser.read_xml(files, _STRUCTURE, str(output), relative_to_default_data=False, n_threads=1)
    if not all((output / f"{name}.tsv").stat().st_size for name in ("Abstract", "Reference")):
        raise SystemExit("pubmedparser2 wrote no abstracts or no references")


READERS: dict[str, Callable[[list[str], Path], None]] = {
    "ingest": run_ingest,
    "pubmedparser2": run_pubmedparser2,
    "pubmed_parser": run_pubmed_parser,
}


def time_reader(name: str, warm_up: str, files: list[str]) -> None:
    """Runs in a process of its own, held to one core. A tiny file goes first, to leave imports out."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as scratch:
        READERS[name]([warm_up], Path(scratch, "warm"))
        start, processor_start = time.perf_counter(), time.process_time()
        READERS[name](files, Path(scratch, "output"))
        print(time.perf_counter() - start, time.process_time() - processor_start)


def xml_megabytes(files: list[Path]) -> float:
    from xopen import xopen

    total = 0
    for file in files:
        with xopen(file, "rb", threads=0) as stream:
            total += sum(map(len, iter(lambda: stream.read(1 << 20), b"")))
    return total / 1e6


def compare(title: str, files: list[Path], warm_up: Path, peers: Path) -> None:
    megabytes = xml_megabytes(files)
    print(f"\n{title}: {len(files)} files, {megabytes:,.0f} MB of XML, one core")
    seconds = {}
    for name in READERS:
        python = sys.executable if name == "ingest" else str(peers / "bin" / "python")
        command = [python, __file__, "--reader", name, str(warm_up), *map(str, files)]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds[name], processor_seconds = map(float, printed.split()[-2:])
        print(
            f"{name:>15} {seconds[name]:7.2f} s ({processor_seconds:5.2f} s of CPU)",
            f"{megabytes / seconds[name]:6.0f} MB/s {seconds[name] / seconds['ingest']:6.1f} x",
            flush=True,
        )


def renumbered_copies(files: list[Path], count: int, folder: Path) -> list[Path]:
    """Copies whose records, and the papers that they cite, have new PMIDs."""
    from xopen import xopen

    copies = [folder / f"copy{number:03}.xml.gz" for number in range(count)]
    for number, copy in enumerate(copies):
        with xopen(files[number % len(files)], "rb", threads=0) as source:
            xml = source.read()
        for tag in (b'<PMID Version="1">', b'<ArticleId IdType="pubmed">'):
            xml = xml.replace(tag, b"%s%d" % (tag, 100 + number))
        with xopen(copy, "wb", threads=0, compresslevel=2) as sink:
            sink.write(xml)
    return copies


def whole_command(files: list[Path], workers: int, output: Path) -> tuple[float, float, int]:
    """Seconds, the peak megabytes of its largest process, and papers. It gets as many cores as workers."""
    cores = sorted(os.sched_getaffinity(0))[:workers]
    command = [sys.executable, "-m", "cite_megatron", "ingest", *map(str, files), "--output", str(output)]
    # A child's peak memory starts from its parent's, so a small parent goes between.
    measure = (
        f"import os, resource, subprocess, sys; os.sched_setaffinity(0, {cores}); "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    peak_kib = subprocess.check_output([sys.executable, "-c", measure, *command, "--workers", str(workers)])
    seconds = time.perf_counter() - start
    papers = json.loads((output / "manifest.json").read_text())["papers"]
    shutil.rmtree(output)
    return seconds, int(peak_kib) * 1024 / 1e6, papers


def scaling(files: list[Path], output: Path) -> None:
    print("\nThe whole command, from start to a synced corpus, on renumbered copies of the real files")
    seconds = {}
    for count, workers in ((len(files) // 4, 1), (len(files), 1), (len(files), 2)):
        seconds[workers], megabytes, papers = whole_command(files[:count], workers, output)
        print(
            f"{count:4} files, {papers:9,} papers, {workers} workers",
            f"{seconds[workers]:6.1f} s {megabytes:6.0f} MB",
        )
    print(f"two cores give {seconds[1] / seconds[2]:.2f} times one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="real PubMed files, gzipped")
    parser.add_argument("--peers", type=Path, default=Path("peers"), help="the peers' virtual environment")
    parser.add_argument("--copies", type=int, default=32, help="files for the second part; 0 skips it")
    parser.add_argument("--reader", choices=READERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.reader:
        return time_reader(options.reader, str(options.files[0]), [str(file) for file in options.files[1:]])

    from cite_megatron.study.synthetic import write_synthetic_pubmed

    real = options.files or sorted(options.peers.glob("lib/*/site-packages/data/pubmed*.xml.gz"))
    if not real:
        parser.error(f"{options.peers} does not hold pubmed-parser")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        [warm_up] = write_synthetic_pubmed(scratch / "warm", 50)
        generated = write_synthetic_pubmed(scratch, 30_000, words=220, references=25, papers_per_file=30_000)
        compare("Real", real, warm_up, options.peers)
        compare("Generated", generated, warm_up, options.peers)
        if options.copies:
            scaling(renumbered_copies(real, options.copies, scratch), scratch / "corpus")


if __name__ == "__main__":
    main()
