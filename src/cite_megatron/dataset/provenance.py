"""What decides a dataset's content."""

from pathlib import Path
from typing import Any

from cite_megatron.dataset.config import BuildConfig
from cite_megatron.folders.checksums import digest
from cite_megatron.folders.provenance import Provenance, library_versions

# Rises when a change to the code gives other pairs, tokens or rows for the same settings.
BUILD_VERSION = 2


def build_provenance(config: BuildConfig, corpus_fingerprint: str, tokenizer_fingerprint: str) -> Provenance:
    """Files count by their content. What transformers makes of a tokenizer is in its fingerprint.

    It opens no corpus, so `corpus_fingerprint` may be any digest of what decides the corpus.
    """
    return Provenance(
        settings=deciding_settings(config),
        inputs={
            "corpus": corpus_fingerprint,
            "tokenizer": tokenizer_fingerprint,
            "exclude": sorted(digest(Path(file).expanduser()) for file in config.exclude),
        },
        versions={"build": BUILD_VERSION, **library_versions("gigatoken", "tokenizers")},
    )


def deciding_settings(config: BuildConfig) -> dict[str, Any]:
    """Those that can change a dataset, less the ones that name a file."""
    settings = {**config.recorded(), "template": config.applied_template.recorded()}
    idle = ["tokenizer", "exclude", *([] if config.matches else ["matching"])]
    return {name: value for name, value in settings.items() if name not in idle}
