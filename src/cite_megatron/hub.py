"""Fetches from the Hugging Face Hub, and turns each way in which that fails into one line."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cite_megatron.errors import DownloadError, InputError, one_line
from cite_megatron.folders.files import naming

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_QUIET_SECONDS = 3


def split_revision(name: str) -> tuple[str, str | None]:
    """NAME@REVISION pins a model of the Hub to a commit, a tag or a branch. A path is never split."""
    if Path(name).expanduser().exists():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def fetch_model(name: str, patterns: Iterable[str], revision: str | None = None) -> Path:
    """`name` itself if it exists, or else a folder with those files of the Hub's model that match.

    That folder is named after its commit. `revision` wins over one in `name`.
    """
    if (path := Path(name).expanduser()).exists():
        return path
    import huggingface_hub

    repository, pinned = split_revision(name)
    advice = "check the name, and for a gated model accept its licence and run `hf auth login`"
    with hub_errors(f"{name}: not a folder, nor a model that the Hugging Face Hub gives", advice, name):
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision or pinned, allow_patterns=list(patterns), tqdm_class=_late_bar()
            )
        )


def _late_bar() -> Any:
    """The Hub's progress bar, shown only for a download that takes a while, and so never for cached files."""
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, delay=_QUIET_SECONDS, **settings)

        def refresh(self, *args: Any, **settings: Any) -> None:  # tqdm's own ignores the delay
            if self.format_dict["elapsed"] >= _QUIET_SECONDS:
                super().refresh(*args, **settings)

    return LateBar


@contextmanager
def hub_errors(what: str, advice: str, name: str | None = None) -> Iterator[None]:
    """Raises "WHAT (cause); ADVICE". A download of `name` that breaks off is told from a wrong name."""
    from huggingface_hub import constants, errors

    try:
        with naming(Path(constants.HF_HUB_CACHE)):
            yield
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise InputError(f"{what} ({type(error).__name__}); {advice}") from None
    # HTTPError is the root of the HTTP client's own errors, and the Xet client raises RuntimeError.
    except (errors.HTTPError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise
        cause = one_line(f"{type(error).__name__}: {error}", 160)
        never_began = isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)
        if name and never_began:
            raise DownloadError(f"{what} (it cannot be reached); check the connection, {advice}") from None
        if name:
            raise DownloadError(
                f"{name}: the download from the Hugging Face Hub broke off ({cause}); run the command again"
            ) from None
        raise DownloadError(f"{what} ({cause}); {advice}") from None
