"""The exceptions. A caller tells faults apart by class, never by message."""


class CiteMegatronError(Exception):
    """A fault that the user can fix. The message is one line: the place, the cause and the fix."""


class SettingsError(CiteMegatronError):
    """A setting is unknown, out of range, or at odds with another."""


class InputError(CiteMegatronError):
    """A file, folder or model that the user named is missing, malformed or unfit for the job."""


class DamagedError(CiteMegatronError):
    """A stored result is not as it was written."""


class NewerFormatError(CiteMegatronError):
    """A later release wrote this result. It is neither read nor replaced."""


class InUseError(CiteMegatronError):
    """Another command is writing to the folder."""


class UnsupportedError(CiteMegatronError):
    """The request is sound, but this release or this machine cannot carry it out."""


class DownloadError(CiteMegatronError):
    """A server did not deliver what was asked of it."""


class StoppedError(CiteMegatronError):
    """The work was told to stop, or one of its processes died. The same command continues it."""


class DivergedError(CiteMegatronError):
    """Training gave a loss or a gradient that is not finite."""


def one_line(cause: object, most: int = 200) -> str:
    """The start of a library's error, or of any other text, fit to stand within one of our messages."""
    return " ".join(str(cause).split())[:most]
