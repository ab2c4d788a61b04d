"""The settings of `build`, which docs/dataset.md explains, and what else decides a dataset's content."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from cite_megatron.dataset.arms import ARMS, AWARE, UNAWARE, Arm, Group
from cite_megatron.dataset.template import PLACES, Form, Template, without_defaults
from cite_megatron.errors import SettingsError
from cite_megatron.folders.digests import Provenance, digest, library_versions
from cite_megatron.settings import OneOf, Range, Settings, Share, checked, from_dict, to_dict

Negatives = Literal["uniform", "matched"]

MAX_PAIRS = 10**9
MAX_ROW_TOKENS = 1 << 24

_AMOUNT = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.IGNORECASE)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}

# Rises when a change to the code gives other pairs, tokens or rows for the same settings.
BUILD_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class PaperFilter(Settings):
    """A paper with no year or language fails a filter on it."""

    min_year: int | None = None
    max_year: int | None = None
    languages: tuple[str, ...] = ()
    min_characters: int | None = None
    max_characters: int | None = None
    max_words: Annotated[int | None, Range(1, 10**9)] = None  # no filter: a longer text is cut


@dataclass(frozen=True, kw_only=True)
class MatchConfig(Settings):
    terms_per_paper: Annotated[int, Range(16, 256)] = 80  # four bytes each, for every paper of the corpus
    mesh_weight: Annotated[float, Range(0, 100)] = 0.5  # of a MeSH heading, against a word of the same rarity
    tolerance: Share = 0.05  # a match within this share of the linked pair's similarity ends the search
    searches: Annotated[int, Range(1, 1000)] = 4  # after this many, the nearest match found is taken


@dataclass(frozen=True, kw_only=True)
class BuildConfig(Settings):
    tokenizer: str
    pairs: int | str | None = None  # such as 4000000 or "4M"; a whole number once checked
    tokens: int | str | None = None  # of the aware arm, in place of `pairs`
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    row_tokens: Annotated[int, Range(8, MAX_ROW_TOKENS)] = 4096
    arms: tuple[str, ...] = (AWARE.name, UNAWARE.name)
    form: Form = "abstracts"
    papers_per_sample: Annotated[int, Range(2, len(PLACES))] = 2
    partners: Annotated[int, Range(1, 64)] = 1
    linked_share: Share = 0.5
    negatives: Negatives = "uniform"
    damping: Annotated[float, Range(0, 2)] = 0.0
    repeats: bool = False
    heldout_pairs: Annotated[int, Range(0, 10**6)] = 1000
    heldout_from_year: Annotated[int | None, Range(1, 9999)] = None
    exclude: tuple[str, ...] = ()
    keep_pubmedqa: bool = False
    papers: PaperFilter = field(default_factory=PaperFilter)
    template: Template = field(default_factory=Template)
    matching: MatchConfig = field(default_factory=MatchConfig)
    cache: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.pairs is None) == (self.tokens is None):
            raise SettingsError("give the dataset's size as either --pairs or --tokens")
        size = "pairs" if self.tokens is None else "tokens"
        object.__setattr__(self, size, _parse_amount(size, getattr(self, size)))
        checked("pairs", self.pairs, Annotated[int | None, Range(1, MAX_PAIRS)])
        written = OneOf([name for name, arm in ARMS.items() if arm.variant_of is None])
        checked("arms", self.arms, tuple[Annotated[str, written], ...])
        if not self.arms or len(set(self.arms)) < len(self.arms):
            raise SettingsError(f"arms must name some of {', '.join(written.choices)}, each once")
        if self.template.max_words is not None:
            raise SettingsError("unknown setting template.max_words; did you mean papers.max_words?")
        if self.negatives == "matched" and self.linked_share == 0:
            raise SettingsError("matched negatives are matched to linked pairs; raise linked_share")
        if self.partners > 1 and self.linked_share == 0:
            raise SettingsError("partners are drawn for papers that have linked ones; raise linked_share")
        if self.form == "passages" and (self.matches or self.template.linked_reverse):
            raise SettingsError(
                "form=passages has no matched pairs, topical arm or linked_reverse; use form=abstracts"
            )
        if self.papers_per_sample > 2 and (self.matches or self.form == "passages"):
            raise SettingsError(
                "chains have no matched pairs, topical arm or passage form; set papers_per_sample=2"
            )
        if self.partners > 1 and (self.papers_per_sample > 2 or self.form == "passages" or self.damping):
            raise SettingsError("partners do not combine with chains, passages or damping; set partners=1")

    @classmethod
    def of_manifest(cls, manifest: Mapping[str, Any]) -> "BuildConfig":
        """The settings that a stored dataset was built with. `exclude` has only its files' names."""
        values = {"keep_pubmedqa": True, **manifest["settings"]}  # format 1 left out only what it was told to
        values.pop("heldout_matched", None)  # which it records too, and which never had an effect
        return from_dict(cls, values)

    @property
    def applied_template(self) -> Template:
        """All that decides how a paper and a sample are written."""
        return replace(self.template.for_form(self.form), max_words=self.papers.max_words)

    @property
    def written_arms(self) -> list[Arm]:
        return [ARMS[name] for name in self.arms]

    @property
    def stand_ins(self) -> bool:
        """Whether any arm takes a matched pair in place of each linked one."""
        return any(Group.STAND_INS in arm.groups for arm in self.written_arms)

    @property
    def matches(self) -> bool:
        """Whether any pair is matched by topic."""
        return self.negatives == "matched" or self.stand_ins

    def recorded(self) -> dict[str, Any]:
        """The settings that can change a dataset, as its manifest holds them."""
        later = "papers_per_sample", "partners", "heldout_from_year"
        values = without_defaults(to_dict(self), BuildConfig, *later)
        del values["cache"]
        values["papers"] = without_defaults(values["papers"], PaperFilter, "max_words")
        values["template"] = self.template.recorded()
        return values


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


def _parse_amount(name: str, amount: int | str) -> int:
    """Reads 4000000, 4,000,000, 4e6 and 4M alike."""
    found = _AMOUNT.fullmatch(str(amount).strip())
    number = Decimal(found[1].replace(",", "")).scaleb(_POWERS[found[2].lower()]) if found else Decimal(0)
    # 4.000 is four thousand in much of the world.
    if number < 1 or number != int(number) or re.fullmatch(r"\d+\.000", str(amount)):
        raise SettingsError(f"{name} is {amount}; give a whole number above 0, such as 20000 or 1.8B")
    return int(number)
