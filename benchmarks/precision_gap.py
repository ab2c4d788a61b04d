"""Measures how far BF16 and FP8 put a real model's loss and gradient from fp32. A CPU is enough.

    python benchmarks/precision_gap.py --model HuggingFaceTB/SmolLM2-135M --data runs/dataset

Each of the dataset's first rows is taken alone. A run logs such figures for its own weights as it starts.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.hardware import import_megatron
from cite_megatron.model.execution import Execution
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.processes import joined_processes
from cite_megatron.run.config import TrainSettings


def scaled_product(left: Any, right: Any, left_scale: Any, right_scale: Any, **options: Any) -> torch.Tensor:
    """The same numbers as torch's FP8 GEMM, which on a CPU would take minutes for each row."""
    product = (left.float() @ right.float() * (left_scale * right_scale)).to(options["out_dtype"])
    return product if options["out"] is None else options["out"].copy_(product)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True, metavar="NAME|DIR")
    parser.add_argument("--data", type=Path, required=True, metavar="DATASET")
    parser.add_argument("--rows", type=int, default=3)
    options = parser.parse_args()
    import_megatron()
    from cite_megatron.plan.rows import PackedRows
    from cite_megatron.train.trainer import gap_of, products, start_trainer

    model, dataset = Pretrained.open(options.model), Dataset.open(options.data)
    rows = PackedRows(dataset, "aware", heldout=False, vocabulary=model.architecture.vocabulary)
    settings = TrainSettings(clip_norm=0)
    exact: dict[int, tuple[float, torch.Tensor]] = {}
    tensors = model.tensors()
    with joined_processes() as processes, patch.object(torch, "_scaled_mm", scaled_product):
        for precision in ("fp32", "bf16", "fp8"):
            execution = Execution(processes.device, precision)
            with start_trainer(model.architecture, execution, settings, dataset.row_tokens, 1) as trainer:
                for number in range(options.rows):
                    trainer.load(tensors)
                    loss = trainer.step([rows[number]]).loss
                    gradient = torch.cat([view.flatten() for _, view in trainer.gradients()])
                    exact_loss, exact_gradient = exact.setdefault(number, (loss, gradient))
                    gap = gap_of(products(gradient, exact_gradient))
                    print(
                        f"{precision}, row {number + 1}: loss {loss:.4f} ({loss - exact_loss:+.4f}), "
                        f"gradient {gap.error:.1%} from fp32, with {gap.length:.3f} of its length along it"
                    )


if __name__ == "__main__":
    main()
