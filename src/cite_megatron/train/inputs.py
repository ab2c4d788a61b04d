"""All that a run reads, opened and checked before a weight is loaded or the run's folder is touched."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.tokens.tokenizer import load_tokenizer
from cite_megatron.errors import InputError
from cite_megatron.hub import split_revision
from cite_megatron.model.pretrained import Pretrained
from cite_megatron.train.batches import GeneralRows, PackedRows, RowStream
from cite_megatron.train.blend import BlendSource, open_blend
from cite_megatron.train.config import TrainConfig
from cite_megatron.train.export import base_folder
from cite_megatron.train.length import resolved
from cite_megatron.train.processes import Processes
from cite_megatron.train.run import Run


@dataclass(frozen=True)
class RunInputs:
    config: TrainConfig  # with `batch_rows` and `lr` filled in
    dataset: Dataset
    model: Pretrained
    blend: list[BlendSource]
    general: list[GeneralRows]  # the rows of each source of `blend`
    stream: RowStream

    @classmethod
    def open(cls, config: TrainConfig) -> "RunInputs":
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
        vocabulary = model.architecture.vocabulary
        arm = PackedRows(
            dataset, config.arm, heldout=False, vocabulary=vocabulary, label_weight=config.label_weight
        )
        blend = open_blend(config.blend, tokenizer, model.folder)
        general = [GeneralRows(source.prefix, dataset.row_tokens, vocabulary) for source in blend]
        return cls(config, dataset, model, blend, general, RowStream(arm, general, config))

    def read_through(self, processes: Processes) -> list[str]:
        """Refuses damaged tokens, in files of any size. Returns a checksum of each blended source."""
        processes.first(lambda: self.dataset.checked(f"{self.config.arm}.bin", thorough=True))
        return [
            source.read_through(rows.dtype, self.model.architecture.vocabulary, processes)
            for source, rows in zip(self.blend, self.general, strict=True)
        ]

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
