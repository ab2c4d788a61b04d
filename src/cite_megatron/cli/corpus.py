"""The commands of the corpus stage."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cite_megatron.cli import Json, Scheduler
from cite_megatron.errors import SettingsError

commands = typer.Typer()


@commands.command()
def download(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the files.")],
    mirror: Annotated[
        str | None, typer.Option(help="The URL that holds baseline/ and updatefiles/.  [default: NLM's]")
    ] = None,
    updates: Annotated[bool, typer.Option(help="Fetch the daily updates as well as the baseline.")] = True,
    limit: Annotated[int | None, typer.Option(help="Fetch only the first so many files.")] = None,
    workers: Annotated[int, typer.Option(help="Connections at a time.")] = 4,
    retries: Annotated[int, typer.Option(help="Further tries for each file.")] = 6,
    as_json: Json = False,
) -> None:
    """Fetch PubMed's baseline and updates, checked against their MD5s. Run it again to resume or update."""
    from cite_megatron.corpus.download import NLM, download

    counts = download(
        output, mirror=mirror or NLM, updates=updates, limit=limit, workers=workers, retries=retries
    )
    line = (
        f"{counts['files']:,} files ({counts['bytes'] / 1e9:,.2f} GB), of which {counts['fetched']:,} are new"
    )
    print(json.dumps(counts, indent=2) if as_json else line)


@commands.command()
def ingest(
    output: Annotated[Path, typer.Option("--output", "-o", help="The corpus folder.")],
    inputs: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs of papers.")] = None,
    citations: Annotated[
        list[str] | None, typer.Option(help="A table of further edges, citing then cited. May be repeated.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=NAME",
            help="The column that holds a field, such as id, abstract, title, year, references, citing or "
            "cited; ignore=NAME hides a column. May be repeated.",
        ),
    ] = None,
    id_prefix: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Put this before a table's own numbers, so that they are no PMIDs."
        ),
    ] = "",
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out and list a bad record, which is otherwise an error.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop the files that the corpus already holds.")
    ] = False,
    keep_retracted: Annotated[bool, typer.Option("--keep-retracted", help="Keep retracted papers.")] = False,
    workers: Annotated[int | None, typer.Option(help="Local processes.  [default: every core]")] = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Read papers and citations into a corpus, or add them to one.

    Reads PubMed, PubMed Central, OpenAlex, Semantic Scholar, Crossref, iCite and OpenCitations; the exports
    of Europe PMC, Lens, Web of Science, Scopus and Dimensions; RIS and BibTeX; and any table in JSON, CSV,
    TSV or Parquet, plain or compressed.
    """
    from cite_megatron.corpus.ingest import ingest
    from cite_megatron.corpus.show import summary_text

    summary = ingest(
        inputs or (),
        output,
        citations=citations or (),
        columns=_columns(column or []),
        id_prefix=id_prefix,
        skip_bad=skip_bad,
        replace=replace,
        keep_retracted=keep_retracted,
        workers=workers,
        scheduler=scheduler,
    )
    print(json.dumps(summary, indent=2) if as_json else summary_text(summary))


def _columns(words: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for word in words:
        field, equals, name = word.partition("=")
        if not equals:
            raise SettingsError(f"--column {word!r}: write FIELD=NAME, as in --column id=patent_id")
        if columns.setdefault(field, name) != name:
            raise SettingsError(f"--column names {field!r} twice; ingest files that differ one after another")
    return columns


@commands.command()
def show(
    folder: Annotated[Path, typer.Argument(help="A corpus, dataset, run, exported model, scores or study.")],
    paper: Annotated[str | None, typer.Option(help="Any id of one paper of a corpus.")] = None,
    samples: Annotated[int, typer.Option(min=0, help="How many samples of a dataset to print.")] = 3,
    as_json: Json = False,
) -> None:
    """Describe a result, or print a paper with what it cites and what cites it."""
    from cite_megatron.folders.results import kind_of

    kind = kind_of(folder) if paper is None else None
    if kind in ("run", "model", "scores", "study"):
        from cite_megatron.report.show import show_result

        print(show_result(folder, kind, as_json))
        return
    if kind == "dataset":
        from cite_megatron.dataset.show import show_dataset

        print(show_dataset(folder, samples, as_json))
        return
    from cite_megatron.corpus.show import show_corpus, show_paper

    print(show_corpus(folder, as_json) if paper is None else show_paper(folder, paper, as_json))
