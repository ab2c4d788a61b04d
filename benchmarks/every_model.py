"""Trains a tiny random model of each causal type that transformers has, and compares it with transformers.

    python benchmarks/every_model.py [TYPE ...]

Our trainer takes one step on packed rows, with `backend=transformers`. The reference reads each sample alone.
The loss and the whole gradient must agree within 1e-5.
"""

import argparse
import gc
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from training.tiny_models import VOCABULARY, tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cite_megatron.errors import CiteMegatronError, one_line
from cite_megatron.hardware import Hardware, import_megatron
from cite_megatron.model.batch import Row
from cite_megatron.plan.job import Job
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.pretrained.network import auto_class
from cite_megatron.processes import joined_processes
from cite_megatron.run.config import TrainSettings

LIMIT = 1e-5
_ROW_TOKENS = 48
_LENGTHS = ((20, 5, 19), (13, 30))
_MOST_PARAMETERS = 3 * 10**7


def write_tiny(model_type: str, folder: Path) -> Any:
    """Returns it as transformers loads it. It has no balancing loss, which depends on the batch."""
    config = tiny_config(model_type)
    for key in {"router_aux_loss_coef", "aux_loss_coef"} & vars(text := config.get_text_config()).keys():
        setattr(text, key, 0.0)
    with torch.device("meta"):
        if auto_class(config).from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    (made := auto_class(config).from_config(config, dtype=torch.float32)).save_pretrained(folder)
    loaded = auto_class(config).from_pretrained(folder, attn_implementation="eager")
    for name, parameter in made.named_parameters():  # loading forgets that sinusoids are frozen
        loaded.get_parameter(name).requires_grad_(parameter.requires_grad)
    return loaded


def alone(model: Any, samples: list[np.ndarray]) -> float:
    """The mean loss. It leaves the gradients in the model."""
    total, targets = 0.0, sum(len(sample) - 1 for sample in samples)
    for ids in map(torch.from_numpy, samples):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        (loss := F.cross_entropy(logits, ids[1:], reduction="sum") / targets).backward()
        total += loss.item()
    return total


def try_type(model_type: str) -> tuple[str, str]:
    """The outcome, and the figures or the cause."""
    from cite_megatron.train.trainer import start_trainer

    generator = np.random.default_rng(0)
    rows: Any = [[generator.integers(3, VOCABULARY, length) for length in lengths] for lengths in _LENGTHS]
    settings = TrainSettings(backend="transformers", precision="fp32", clip_norm=0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            reference = write_tiny(model_type, Path(folder))
            expected = alone(reference, [sample for row in rows for sample in row])
        except Exception as error:  # of the shrunken config, in transformers alone
            return "no tiny model", f"{type(error).__name__}: {one_line(error, 120)}"
        try:
            model = Pretrained.open(folder)
            job = Job(settings, model.architecture, Hardware.here(), 1, _ROW_TOKENS)
            with start_trainer(job.architecture, job.execution, settings, _ROW_TOKENS, 1) as trainer:
                trainer.load(tensors := model.tensors())
                way = trainer.model.settle(Row.of(rows[0]), _ROW_TOKENS)
                loss = trainer.step([Row.of(row) for row in rows]).loss
                ours = {tensors[block.tensor].name: view.clone() for block, view in trainer.gradients()}
        except CiteMegatronError as error:
            return "refused", one_line(error)
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {one_line(error)}"
    if not any(map(dict(reference.named_parameters()).__contains__, ours)):  # Gemma 3's files have old names
        ours = {name.replace("language_model.model.", "model.language_model."): g for name, g in ours.items()}
    theirs = {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    difference = sum((ours.get(name, 0) - theirs.get(name, 0)).square().sum() for name in ours | theirs)
    gap = float(difference / sum(each.square().sum() for each in theirs.values())) ** 0.5
    errors = abs(loss - expected) / expected, gap
    outcome = "agrees" if all(error <= LIMIT for error in errors) else "DIFFERS"
    return outcome, "loss {:.0e}, gradient {:.0e}, in {}".format(*errors, way)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="default: all")
    types = parser.parse_args().types or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    import_megatron()
    warnings.simplefilter("ignore")
    outcomes: Counter[str] = Counter()
    for model_type in types:
        with joined_processes():  # anew, since each trainer leaves groups with threads behind
            outcome, detail = try_type(model_type)
        outcomes[outcome] += 1
        print(f"{model_type:<28}{outcome:<15}{detail}", flush=True)
        gc.freeze()  # or each type's collection would walk all that was imported
    gc.unfreeze()
    print(f"transformers {transformers.__version__}, {len(types)} types: {dict(outcomes)}")


if __name__ == "__main__":
    main()
