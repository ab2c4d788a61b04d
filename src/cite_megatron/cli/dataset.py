"""The commands of the dataset stage."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from cite_megatron.cli import ConfigFile, Json, Scheduler

commands = typer.Typer()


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
