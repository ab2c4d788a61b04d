"""The commands of the evaluate stage."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cite_megatron.cli import ConfigFile

commands = typer.Typer()

_Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Any other settings.")]
_TaskData = Annotated[
    Path | None, typer.Option(help="A folder of the publishers' files, in place of the hub.")
]


@commands.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face model, by name or folder, or a run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the scores.")],
    settings: _Settings = None,
    config_file: ConfigFile = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            help="paper (the default), one of its nine, medhop, heldout_pairs, two_hop, pair_probes, "
            "ranking, any other task of lm-eval, or a task's .yaml file."
        ),
    ] = None,
    text: Annotated[
        list[Path] | None, typer.Option(help="A file of texts or conversations, to measure the loss on.")
    ] = None,
    task_data: _TaskData = None,
    probes: Annotated[
        Path | None, typer.Option(help="A dataset, for the tasks on its held-out papers.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(help="Score a seeded sample of this many in each task.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Copies of the model. [default: one a GPU]")] = None,
    card: Annotated[
        bool, typer.Option("--card", help="Also put the scores in the export's model card.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print results.json, not a table.")] = False,
) -> None:
    """Score a model with lm-eval, keeping each question's outcome."""
    from cite_megatron.evaluate.config import EvalConfig
    from cite_megatron.settings import load_config

    flags = {
        "tasks": tasks,
        "text": text or None,
        "task_data": task_data,
        "probes": probes,
        "limit": limit,
    }
    config = load_config(EvalConfig, config_file, settings or (), flags)

    from cite_megatron.evaluate.harness import evaluate_model
    from cite_megatron.report.wording import results_table

    results = evaluate_model(model, output, config, workers=workers, card=card)
    print(json.dumps(results, indent=2) if as_json else results_table(results))


@commands.command()
def finetune(
    model: Annotated[str, typer.Argument(help="A Hugging Face model, by name or folder, or a run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the run.")],
    settings: _Settings = None,
    config_file: ConfigFile = None,
    conversations: Annotated[
        Path | None, typer.Option(help="A file of your own conversations, in place of the tasks.")
    ] = None,
    task_data: _TaskData = None,
    limit: Annotated[int | None, typer.Option(help="Train on a sample of this many from each task.")] = None,
    steps: Annotated[int | None, typer.Option(help="Optimizer steps. [default: one epoch]")] = None,
    batch_rows: Annotated[int | None, typer.Option(help="Rows in a step, over all GPUs.")] = None,
    lr: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
) -> None:
    """Train on the tasks' training splits or on conversations, with the loss on the answer alone."""
    from cite_megatron.evaluate.finetune import FinetuneConfig, finetune_model
    from cite_megatron.settings import load_config

    flags = {"task_data": task_data, "limit": limit, "steps": steps, "batch_rows": batch_rows, "lr": lr}
    flags["conversations"] = conversations
    finetune_model(model, output, load_config(FinetuneConfig, config_file, settings or (), flags))


@commands.command()
def report(
    results: Annotated[
        list[str],
        typer.Argument(
            metavar="STUDY | NAME=SCORES...",
            help="A study, finished or not, or folders written by eval. A name given again is another seed.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder for the report. [default: STUDY/report]")
    ] = None,
) -> None:
    """Compare arms, with error bars, in Markdown, CSV, LaTeX and one HTML page."""
    from cite_megatron.errors import SettingsError
    from cite_megatron.folders.results import kind_of
    from cite_megatron.report.comparison import StudyResults, named_entries
    from cite_megatron.report.write import summary_of, write_report

    first = Path(results[0]).expanduser()
    if len(results) == 1 and kind_of(first) == "study":
        found, output = StudyResults.open(first), output or first / "report"
    else:
        found = StudyResults(named_entries(results), [], [])
    if output is None:
        raise SettingsError("give --output, the folder for the report")
    write_report(found.entries, output, datasets=found.datasets, missing=found.missing)
    print(summary_of(output))


@commands.command()
def score(
    model: Annotated[str, typer.Argument(help="A run, or its export.")],
    table: Annotated[
        Path,
        typer.Argument(
            metavar="PAIRS | QUERIES",
            help="A table with the columns first and second, or with --top one of abstracts or ids.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new .csv or .tsv file. Without it, --top prints its table."),
    ] = None,
    corpus: Annotated[
        Path | None, typer.Option(help="The corpus in which ids are looked up, and references sought.")
    ] = None,
    top: Annotated[int | None, typer.Option(help="Suggest this many references for each query.")] = None,
    shortlist: Annotated[
        int | None,
        typer.Option(help="The model ranks this many similar papers. [default: 5 times --top, at least 100]"),
    ] = None,
    dataset: Annotated[
        Path | None, typer.Option(help="Use this dataset's template. [default: the model's own]")
    ] = None,
    dtype: Annotated[str, typer.Option(help="auto (which is float32), bfloat16 or float16.")] = "auto",
    batch_tokens: Annotated[int | None, typer.Option(help="The most tokens in one forward pass.")] = None,
    workers: Annotated[int | None, typer.Option(help="Copies of the model. [default: one a GPU]")] = None,
) -> None:
    """Give each pair of papers its chance of a citation, or with --top suggest references for abstracts."""
    from cite_megatron.errors import SettingsError

    options: dict[str, Any] = {
        "dataset": dataset,
        "dtype": dtype,
        "batch_tokens": batch_tokens,
        "workers": workers,
    }
    if top is None:
        if shortlist is not None:
            raise SettingsError("--shortlist needs --top, the number of references to suggest")
        if output is None:
            raise SettingsError("give --output for the scored pairs, or --top to suggest references")
        from cite_megatron.evaluate.links.pairs import score_pairs

        score_pairs(model, table, output, corpus=corpus, **options)
    else:
        if corpus is None:
            raise SettingsError("--top needs --corpus, the papers to suggest from")
        from cite_megatron.evaluate.links.suggest import as_table, suggest_references
        from cite_megatron.evaluate.links.tables import print_table

        found = suggest_references(
            model, table, output, corpus=corpus, top=top, shortlist=shortlist, **options
        )
        if output is None:
            return print_table(as_table(found))
    print(output)
