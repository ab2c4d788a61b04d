"""The commands that prepare data, and `show`."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from cite_megatron.cli import ConfigFile, Json, Scheduler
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


_SETTING = re.compile(r"[A-Za-z_][\w.-]*=")


@commands.command()
def build(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...|CORPUS [KEY=VALUE]...", help="A corpus, or what `ingest` reads."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The dataset folder.")],
    tokenizer: Annotated[str | None, typer.Option(help="A model's name or folder.")] = None,
    pairs: Annotated[str | None, typer.Option(help="How many pairs, such as 20000 or 4M.")] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Or how many tokens in the aware arm, such as 1.8B.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="[default: 0]")] = None,
    row_tokens: Annotated[
        int | None, typer.Option(help="The length of a packed row.  [default: 4096]")
    ] = None,
    negatives: Annotated[
        str | None, typer.Option(help="uniform, or matched by topic.  [default: uniform]")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help="A file of ids to leave out, beside PubMedQA's. May be repeated.")
    ] = None,
    config: ConfigFile = None,
    workers: Annotated[
        int | None, typer.Option(help="Local threads and processes.  [default: every core]")
    ] = None,
    scheduler: Scheduler = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a dataset even if a run may still need it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Draw pairs of papers, and write each arm as Megatron's .bin and .idx files.

    Other settings go in --config or follow as KEY=VALUE: arms=[aware,unaware,unlabelled,topical],
    linked_share=0.5, heldout_pairs=1000, repeats=true, damping=0.5, form=passages, papers.min_year=2000,
    template.linked='...'. docs/dataset.md has them all.
    """
    from cite_megatron.dataset.config import BuildConfig
    from cite_megatron.settings import load_config

    settings = [each for each in arguments if _SETTING.match(each) and not os.path.exists(each)]
    flags = {
        "tokenizer": tokenizer,
        "pairs": pairs,
        "tokens": tokens,
        "seed": seed,
        "row_tokens": row_tokens,
        "negatives": negatives,
        "exclude": exclude or None,
    }
    chosen = load_config(BuildConfig, config, settings, flags)

    from cite_megatron.dataset.build import build_dataset
    from cite_megatron.dataset.show import summary_text

    inputs = [each for each in arguments if each not in settings]
    manifest = build_dataset(inputs, output, chosen, workers=workers, scheduler=scheduler, replace=replace)
    print(json.dumps(manifest, indent=2) if as_json else summary_text(manifest))


@commands.command()
def verify(
    dataset: Annotated[Path, typer.Argument(help="The dataset folder.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT...|CORPUS]", help="What the dataset was built from."),
    ] = None,
    samples: Annotated[
        int, typer.Option(min=0, help="How many samples of each arm to tokenise again.")
    ] = 1000,
    every: Annotated[bool, typer.Option("--all", help="Tokenise every sample again.")] = False,
) -> None:
    """Check a dataset's files and rows and, given its corpus, every label and a spread of samples' tokens."""
    from cite_megatron.dataset.verify import verify_dataset

    print("\n".join(verify_dataset(dataset, inputs or None, samples=None if every else samples)))
