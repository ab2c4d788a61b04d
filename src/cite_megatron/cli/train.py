"""The commands of the train stage."""

from pathlib import Path
from typing import Any

import typer

from cite_megatron.errors import SettingsError

commands = typer.Typer()


@commands.command()
def train(
    settings: list[str] = typer.Argument(None, metavar="[KEY=VALUE]...", help="Any key of docs/training.md."),
    config: Path = typer.Option(None, metavar="FILE", help="Settings as YAML; flags and KEY=VALUE win."),
    model: str = typer.Option(
        None, metavar="NAME|DIR", help="The Hugging Face model (NAME@REVISION pins it) or run to start from."
    ),
    data: Path = typer.Option(None, metavar="DATASET", help="A folder that `build` wrote."),
    arm: str = typer.Option(None, help="Which arm of the dataset.  [default: aware]"),
    output: Path = typer.Option(None, "--output", "-o", metavar="RUN", help="The run's folder; it resumes."),
    steps: int = typer.Option(None, help="[default: one epoch]"),
    batch_rows: int = typer.Option(
        None, help="Rows in a step, over all processes.  [default: 256, or fewer on a small dataset]"
    ),
    lr: float = typer.Option(None, help="The peak learning rate.  [default: 2e-5; with LoRA 2e-4]"),
    seed: int = typer.Option(None, help="Decides the order of the rows.  [default: 0]"),
    precision: str = typer.Option(None, help="fp32, bf16 or fp8.  [default: bf16 on a GPU, else fp32]"),
    save_every: int = typer.Option(None, help="Steps between checkpoints.  [default: 100]"),
    tensor_parallel: int = typer.Option(None, help="Processes that share each layer.  [default: 1]"),
    pipeline_parallel: int = typer.Option(None, help="Stages that share the layers.  [default: 1]"),
    dry_run: bool = typer.Option(False, "--dry-run", help="Print steps, memory and time, and train nothing."),
    gpus: int = typer.Option(None, min=1, help="How many GPUs --dry-run plans for.  [default: those here]"),
    gpu_memory: float = typer.Option(
        None, min=1, metavar="GIB", help="Of each GPU that --dry-run plans for."
    ),
) -> None:
    """Continually pre-train a model on one arm of a dataset.

    For several GPUs: torchrun --nproc-per-node gpu -m cite_megatron train ...
    """
    from cite_megatron.run.config import TrainConfig
    from cite_megatron.settings import load_config
    from cite_megatron.train.entry import train_model

    flags = {
        "model": model,
        "data": data,
        "arm": arm,
        "output": output,
        "steps": steps,
        "batch_rows": batch_rows,
        "lr": lr,
        "seed": seed,
        "precision": precision,
        "save_every": save_every,
        "tensor_parallel": tensor_parallel,
        "pipeline_parallel": pipeline_parallel,
    }
    if not dry_run:
        if gpus:
            raise SettingsError(f"--gpus is for --dry-run; to train, use torchrun --nproc-per-node {gpus}")
        if gpu_memory:
            raise SettingsError("--gpu-memory is for --dry-run; a run measures its GPU")
        train_model(load_config(TrainConfig, config, settings or (), flags))
        return
    from cite_megatron.plan.dry_run import plan_run

    # A plan writes nothing, so it needs no output folder.
    chosen = load_config(TrainConfig, config, settings or (), {**flags, "output": output or ""})
    print(plan_run(chosen, gpus, gpu_memory))


@commands.command()
def export(
    run: Path = typer.Argument(metavar="RUN|DATASET", help="A folder that `train` or `build` wrote."),
    output: Path = typer.Option(..., "--output", "-o", metavar="DIR", help="Where to write it."),
    step: int = typer.Option(None, help="A kept checkpoint, also of an unfinished run.  [default: the end]"),
    format: str = typer.Option(
        None, help="A run: hf (default) or megatron. A dataset: jsonl (default) or megatron."
    ),
    adapter: bool = typer.Option(False, "--adapter", help="Write a LoRA run's adapters alone, for PEFT."),
    base: str = typer.Option(
        None, metavar="NAME|DIR", help="The run's base model, if it is needed and has moved."
    ),
    onto: str = typer.Option(
        None,
        metavar="NAME|DIR",
        help="Add what the run changed to this model, such as an instruct one.",
    ),
    scale: float = typer.Option(None, help="How much of the change --onto adds.  [default: 1]"),
    dtype: str = typer.Option(
        None,
        help="float32, bfloat16, float16, or base for the base model's.  "
        "[default: base, unless rounding would lose part of the training]",
    ),
) -> None:
    """Write a run's model for Hugging Face or Megatron, or a dataset's samples for another trainer."""
    from cite_megatron.folders.results import kind_of

    chosen: Any = format and format.lower()
    if kind_of(run) == "dataset":
        from cite_megatron.dataset.export import export_dataset

        if step is not None or scale is not None or adapter or base or dtype or onto:
            raise SettingsError(
                f"{run}: is a dataset, and every option but --output and --format is for a run"
            )
        print(export_dataset(run, output, format=chosen or "jsonl"))
        return
    from cite_megatron.export.stage import export_model

    if adapter and chosen not in (None, "adapter"):
        raise SettingsError("--adapter is a format of its own; leave out --format")
    chosen = "adapter" if adapter else chosen or "hf"
    stored_type: Any = (dtype or "auto").lower()
    print(
        export_model(
            run, output, step=step, format=chosen, base=base, dtype=stored_type, onto=onto, scale=scale
        )
    )


@commands.command()
def doctor() -> None:
    """Say which training backends this machine has, and how to get the others."""
    from cite_megatron.train.doctor import examine_machine

    print(examine_machine())
