"""Continual pre-training of language models on a citation graph.

The names below are the whole Python API (docs/api.md). Each is imported when it is first used, so that
preparing data never loads torch.
"""

import importlib
from typing import Any

__version__ = "0.3.0"

_MODULE_OF = {
    "CiteMegatronError": "errors",
    "SettingsError": "errors",
    "InputError": "errors",
    "DamagedError": "errors",
    "NewerFormatError": "errors",
    "InUseError": "errors",
    "UnsupportedError": "errors",
    "DownloadError": "errors",
    "StoppedError": "errors",
    "DivergedError": "errors",
    "load_config": "settings",
    "download": "corpus.download",
    "ingest": "corpus.ingest",
    "BuildConfig": "dataset.config",
    "build_dataset": "dataset.build",
    "verify_dataset": "dataset.verify",
    "export_dataset": "dataset.export",
    "TrainConfig": "run.config",
    "train_model": "train.entry",
    "export_model": "export.stage",
    "FinetuneConfig": "evaluate.finetune",
    "finetune_model": "evaluate.finetune",
    "EvalConfig": "evaluate.config",
    "evaluate_model": "evaluate.harness",
    "score_pairs": "evaluate.links.pairs",
    "suggest_references": "evaluate.links.suggest",
    "Entry": "report.comparison",
    "write_report": "report.write",
    "StudyConfig": "study.config",
    "run_study": "study.run",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
