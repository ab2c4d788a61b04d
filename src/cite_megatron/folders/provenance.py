"""What decides a result. Each stage has one function that returns its `Provenance`, and whatever asks "is
this result still valid?" calls that function: the study, the resume check and the caches."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from cite_megatron.folders.checksums import fingerprint


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """All values are JSON values.

    `settings` are resolved, defaults and `auto` included. Left out are those that only say how the work is
    carried out, and a later release's setting while it has the value that gives the earlier result.
    `inputs` are fingerprints of content, never paths. `versions` holds the stage's own number, which rises
    when a change to the code changes the result, and those of the libraries that can change it.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return fingerprint(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Equal to a copy that was stored as JSON."""
        return json.loads(json.dumps(asdict(self)))

    def difference(self, stored: Mapping[str, Any]) -> tuple[str, str, Any, Any] | None:
        """The first change since `stored`, an earlier `to_dict`: its part, its name, then, and now."""
        for part, now in self.to_dict().items():
            then = stored.get(part, {})
            for name in {**now, **then}:
                if then.get(name) != now.get(name):
                    return part, name, then.get(name), now.get(name)
        return None


def library_versions(*names: str) -> dict[str, str | None]:
    """Of these distributions, without importing them. One that is not installed has None."""
    return {name: _installed(name) for name in names}


def _installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
