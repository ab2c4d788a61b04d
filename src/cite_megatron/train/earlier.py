"""What runs of format version 1 hold in place of today's values, so that they are still recognised."""

from pathlib import Path

from cite_megatron.checksums import checksum, fingerprint, sampled_digest
from cite_megatron.train.config import Blend


def sampled_model_fingerprint(files: list[Path]) -> str:
    return fingerprint([sampled_digest(file) for file in files])


def sampled_blend_fingerprint(source: Blend) -> str | None:
    """Of a Megatron dataset. Text was always read whole."""
    prefix = str(Path(source.data).expanduser()).removesuffix(".bin").removesuffix(".idx")
    index, tokens = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    return fingerprint([checksum(index), sampled_digest(tokens)]) if index.is_file() else None
