"""The text of a sample: how a paper is written, how two stand together, and the label sentences."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from cite_megatron.errors import SettingsError
from cite_megatron.settings import PositiveCount, Settings, to_dict

Form = Literal["abstracts", "passages"]

# The columns of a dataset's table that name a sample's papers.
PLACES = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")

_FIELD = re.compile(r"\{(\w+)\}")


def without_defaults(values: dict[str, Any], kind: type, *later: str) -> dict[str, Any]:
    """Settings that came after the first release are recorded only when set, so older records stay valid."""
    return {k: value for k, value in values.items() if k not in later or value != getattr(kind, k)}


def _labelled(after: str, label: str | None) -> str:
    return after.rpartition("\n")[0].rstrip() if label is None else after + label


@dataclass(frozen=True, kw_only=True)
class Template(Settings):
    """Only `{name}` is a field, so other braces need no escape. A paper's own text is never searched."""

    paper: str = "{abstract}"
    pair: str = "The first paper: {first}\nThe second paper: {second}\n{label}"
    further: str = "\nThe next paper: {next}\n{label}"  # in a chain, for each paper after the second
    linked: str = "One paper cites the other paper."
    # If set, it says that the second paper cites the first, and `linked` that the first cites the second.
    linked_reverse: str | None = None
    unlinked: str = "The two papers are not in a citation relationship."
    related: str | None = None  # for the topical arm's matched pairs, in place of `unlinked`
    max_words: PositiveCount | None = None  # the setting `papers.max_words`, in a dataset's own template

    def __post_init__(self) -> None:
        super().__post_init__()
        if sorted(_FIELD.findall(self.paper)) not in (["abstract"], ["title"], ["abstract", "title"]):
            raise SettingsError(
                "template.paper must hold {abstract} once, {title} once, or both, and no other field"
            )
        if _FIELD.findall(self.pair) != ["first", "second", "label"] or not self.pair.endswith("{label}"):
            raise SettingsError("template.pair must hold {first}, then {second}, and end with {label}")
        if _FIELD.findall(self.further) != ["next", "label"] or not self.further.endswith("{label}"):
            raise SettingsError("template.further must hold {next}, and end with {label}")
        sentences = [
            s for s in (self.linked, self.linked_reverse, self.unlinked, self.related) if s is not None
        ]
        if len(set(sentences)) < len(sentences) or not all(sentence.strip() for sentence in sentences):
            raise SettingsError("the template's label sentences must differ, and none may be empty")

    def for_form(self, form: Form) -> "Template":
        """The passage form has its own words for whatever was left at its default."""
        if form == "abstracts":
            return self
        own: dict[str, Any] = {
            "pair": "The passage: {first}\nThe paper: {second}\n{label}",
            "linked": "The passage cites the paper.",
            "unlinked": "The passage does not cite the paper.",
        }
        return replace(self, **{k: v for k, v in own.items() if getattr(self, k) == getattr(Template, k)})

    def recorded(self) -> dict[str, Any]:
        """As a manifest holds it. `Template(**recorded)` gives it back."""
        return without_defaults(to_dict(self), Template, "max_words", "further")

    @property
    def title_alone(self) -> bool:
        return self.paper_parts()[1::2] == ["title"]

    def paper_parts(self) -> list[str]:
        """Fixed text at the even places, and the names of fields at the odd ones."""
        return _FIELD.split(self.paper)

    def pair_parts(self) -> tuple[str, str, str]:
        """The fixed text before the first paper, between the papers, and between the second and the label."""
        before, between, after, _ = _FIELD.split(self.pair)[::2]
        return before, between, after

    def ending(self, label: str | None) -> str:
        """What follows the second paper. With no label, the line that would hold it is left out."""
        return _labelled(self.pair_parts()[2], label)

    def gaps(self, papers: int, label: str | None) -> list[str]:
        """The fixed text of a sample: before each of its papers, and after the last."""
        gaps = [*self.pair_parts()[:2], self.ending(label)]
        before, after, _ = _FIELD.split(self.further)[::2]
        for _ in range(papers - 2):
            gaps[-1:] = gaps[-1] + before, _labelled(after, label)
        return gaps

    def sets_apart(self, papers: int, labels: Sequence[str]) -> bool:
        """Whether a space parts every label from the papers beside it, so that they share no token."""
        before, after, _ = _FIELD.split(self.further)[::2]
        sides = [self.ending(label[0]) for label in labels]
        if papers > 2:
            sides += [side for label in labels for side in (after + label[0], label[-1] + before)]
        return all(re.search(r"\s", side) for side in sides)

    def context(self, first: str, second: str) -> str:
        """A sample's text up to its label."""
        return self.sample(first, second, "")

    def sample(self, first: str, second: str, label: str | None) -> str:
        return self.chain([first, second], label)

    def chain(self, texts: Sequence[str], label: str | None) -> str:
        """A sample of two papers or more. The label stands for each pair of neighbours."""
        gaps = self.gaps(len(texts), label)
        return "".join(gap + text for gap, text in zip(gaps, [*texts, ""], strict=True))

    def label(self, linked: bool, first_cites: bool = True) -> str:
        if not linked:
            return self.unlinked
        return self.linked if first_cites else self.linked_reverse or self.linked
