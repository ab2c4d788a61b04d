"""The command line: one module of commands for each stage, gathered in app.py."""

from pathlib import Path
from typing import Annotated

import typer

# The options that several commands share.
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A YAML file of settings.")]
Scheduler = Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")]
