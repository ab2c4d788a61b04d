"""The `cite-megatron` command. Commands import their stage only when they run, which keeps `--help` quick."""

import errno
import io
import sys
from typing import Annotated

import typer

import cite_megatron
from cite_megatron.cli import cache, data, evaluate, study, train
from cite_megatron.errors import CiteMegatronError

app = typer.Typer(
    help="Continually pre-train a language model on a citation graph.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for stage in (study, data, train, evaluate, cache):
    app.add_typer(stage.commands)


def _print_version(asked: bool) -> None:
    if asked:
        print("cite-megatron", cite_megatron.__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    from cite_megatron.progress import show_log

    show_log()


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack a paper's characters
    try:
        app(arguments, prog_name="cite-megatron")
    except CiteMegatronError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {_describe(error)}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: this command needs {error.name}; `pip install .` in the clone brings all of it")
    except MemoryError:
        sys.exit("error: out of memory; use fewer workers or a smaller job")


def _describe(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    advice = {
        errno.ENOENT: "; check the path",
        errno.ENOSPC: "; free some space and run the same command again",
        errno.EFBIG: "; raise `ulimit -f`, or write to a file system that takes larger files",
        errno.EDQUOT: "; free some space and run the same command again",
    }.get(error.errno or 0, "")
    return " ".join(f"{place}{error.strerror or error}{advice}".split())
