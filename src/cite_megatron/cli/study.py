"""The command that runs a whole study."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def study(
    config: Annotated[Path, typer.Argument(help="The study's YAML file; examples/ has some.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes, such as train.lr=1e-5.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The study's folder. The same command resumes.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print steps, disk and time, and train nothing.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print the whole log of each step.")] = False,
) -> None:
    """Build, train each arm and seed, export, score and report, skipping what is finished."""
    from cite_megatron.settings import load_config
    from cite_megatron.study.config import StudyConfig

    chosen = load_config(StudyConfig, config, settings or (), {"output": output})

    if dry_run:
        from cite_megatron.study.dry_run import plan_study

        print(plan_study(chosen))
    else:
        from cite_megatron.progress import outline_only
        from cite_megatron.report.write import summary_of
        from cite_megatron.study.run import run_study

        with nullcontext() if verbose else outline_only():
            run_study(chosen)
        print(summary_of(Path(chosen.output) / "report"))
