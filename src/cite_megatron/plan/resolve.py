"""Resolves a config once, into the plan that the loop, the dry run and the study read.

All that a run reads is opened and checked here, before a weight is loaded or the run's folder is touched.
"""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.tokens.tokenizer import load_tokenizer
from cite_megatron.errors import InputError
from cite_megatron.export.stage import base_folder
from cite_megatron.folders.digests import Provenance
from cite_megatron.hardware import Hardware, import_megatron
from cite_megatron.hub import split_revision
from cite_megatron.plan.job import Job
from cite_megatron.pretrained.files import Pretrained, StoredTensor
from cite_megatron.processes import Processes
from cite_megatron.run.blend import BlendSource, blend_fingerprint, open_blend
from cite_megatron.run.config import TrainConfig, resolved
from cite_megatron.run.record import Run, run_provenance

if TYPE_CHECKING:
    from cite_megatron.plan.rows import GeneralRows, RowStream


@dataclass(frozen=True)
class Plan:
    config: TrainConfig  # with `batch_rows` and `lr` filled in
    job: Job
    dataset: Dataset
    model: Pretrained
    tensors: dict[str, StoredTensor]  # none in a dry run, which needs no weights
    blend: list[BlendSource]
    general: list["GeneralRows"]  # the rows of each source of `blend`
    stream: "RowStream"
    blend_checksums: list[str]  # of each source's tokens; none in a dry run

    @cached_property
    def provenance(self) -> Provenance:
        """It hashes the weights, so only rank 0 asks."""
        settings, model = replace(self.config, precision=self.job.execution.precision), self.model
        inputs = {"model": model.fingerprint(), "dataset": self.dataset.fingerprint}
        return run_provenance(settings, **inputs, arm=settings.arm, base=model.folder)

    def description(self) -> dict[str, Any]:
        """What an export tells of its data. It names no folder of this machine."""
        manifest = self.dataset.manifest
        return {
            "name": Path(self.config.data).resolve().name,
            "template": manifest.get("template"),
            "max_words": manifest.get("settings", {}).get("papers", {}).get("max_words"),
            "row_tokens": self.dataset.row_tokens,
            "pairs": manifest.get("training", {}).get("pairs"),
            "blend": [source.name for source in self.blend],
        }


def resolve(config: TrainConfig, hardware: Hardware, processes: Processes | int) -> Plan:
    """A dry run gives a number of GPUs in place of the processes, and reads no weights."""
    import_megatron()
    from cite_megatron.plan.rows import GeneralRows, PackedRows, RowStream

    dataset, name = Dataset.open(config.data), config.model
    if begun := Run.with_work(Path(config.output)):
        config, name = _as_begun(config, begun)
    config, model = resolved(config, dataset), Pretrained.open(base_folder(name, begun))
    tokenizer = load_tokenizer(model.pinned)
    if tokenizer.fingerprint != dataset.tokenizer_fingerprint:
        raise InputError(
            f"{config.data}: was built with another tokenizer than that of {config.model}; "
            f"build it again with --tokenizer {model.name}"
        )
    gpus = processes if isinstance(processes, int) else processes.count
    shares = dataset.borrowed(config.arm) is not None
    job = Job(config, model.architecture, hardware, gpus, dataset.row_tokens, shares)
    vocabulary = model.architecture.vocabulary
    arm = PackedRows(
        dataset, config.arm, heldout=False, vocabulary=vocabulary, label_weight=config.label_weight
    )
    once: Any = operator.call if isinstance(processes, int) else processes.first
    contents = once(lambda: [blend_fingerprint(source) for source in config.blend])
    blend = open_blend(config.blend, contents, tokenizer, model.folder)
    general = [GeneralRows(source.prefix, dataset.row_tokens, vocabulary) for source in blend]
    tensors, checksums = {}, []
    # A wrong layout and damaged tokens are refused before the weights are fetched.
    if job.candidates and not isinstance(processes, int):
        once(lambda: dataset.checked(f"{config.arm}.bin", thorough=True))
        sources = zip(blend, general, strict=True)
        checksums = [source.read_through(rows.dtype, vocabulary, processes) for source, rows in sources]
        tensors = model.tensors()
    if (stored := model.as_stored(tensors)) is not model:
        model, job = stored, replace(job, architecture=stored.architecture)
    return Plan(
        config, job, dataset, model, tensors, blend, general, RowStream(arm, general, config), checksums
    )


def _as_begun(config: TrainConfig, run: Run) -> tuple[TrainConfig, str]:
    """What is left open stays as the run began: its batch, its rate, and the model's commit on the Hub."""
    settings, first_name = run.start["settings"], run.start["base_model"]
    config = replace(
        config, batch_rows=config.batch_rows or settings["batch_rows"], lr=config.lr or settings["lr"]
    )
    repository, revision = split_revision(first_name)[0], run.start.get("base_revision")
    if revision and config.model in (first_name, repository) and not Path(config.model).exists():
        return config, f"{repository}@{revision}"
    return config, config.model
