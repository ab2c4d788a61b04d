"""Papers' ids: their kinds, one spelling for each, and the 64-bit keys that stand for them (csrc/ids.hpp)."""

import re
import string
import unicodedata
import urllib.parse
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cite_megatron._native import graph
from cite_megatron.errors import InputError

Keys = NDArray[np.uint64]

_NUMBER = "[1-9][0-9]{0,16}"
# Each kind of id: what its clean spelling starts with, and the rest. Records are merged in this order.
_KINDS = {
    "pmid": ("", _NUMBER),
    "pmcid": ("PMC", _NUMBER),
    "openalex": ("W", _NUMBER),
    "s2_corpus": ("CorpusId:", _NUMBER),
    "s2_paper": ("", "[0-9a-f]{40}"),
    "doi": ("", r"10\.[0-9][0-9.]*/.+"),
}
ID_KINDS = tuple(_KINDS)
# Stored parts give a kind as its place here.
KIND_NAMES = (*ID_KINDS, "other")
PMID_KIND, DOI_KIND, OTHER_KIND = map(KIND_NAMES.index, ("pmid", "doi", "other"))

_LETTER_SHIFT = 57  # a key holds a capital letter above this bit, or a hash if it has the top bit

_WEB = r"(?:https?://)?(?:www\.)?"
_SPELLINGS = [
    (rf"(?i)^(?:pmid\s*:?\s*|{_WEB}(?:pubmed\.ncbi\.nlm\.nih\.gov|ncbi\.nlm\.nih\.gov/pubmed)/)"
     r"(\d+)/?$", r"\1"),
    (rf"(?i)^(?:pmc(?:id)?\s*:\s*(?:pmc)?|{_WEB}(?:pmc\.)?ncbi\.nlm\.nih\.gov/(?:pmc/)?articles/(?:pmc)?|pmc)"
     r"(\d+)(?:\.\d+)?/?$", r"PMC\1"),
    (rf"(?i)^(?:openalex\s*:\s*|{_WEB}(?:api\.)?openalex\.org/(?:works/)?)?w(\d+)/?$", r"W\1"),
    (rf"(?i)^(?:{_WEB}api\.semanticscholar\.org/)?corpus_?id\s*:\s*(\d+)$", r"CorpusId:\1"),
    (rf"(?i)^{_WEB}semanticscholar\.org/paper/(?:[^/]+/)?([0-9a-f]{{40}})/?$", r"\1"),
    (r"(?i)^(\S*doi\.org/10\.[^?#]+)[?#].+", r"\1"),
    (rf"(?i)^[(\[<]*(?:doi\s*:\s*|doi\s+)?(?:{_WEB}(?:dx\.)?doi\.org/)?(10\.)", r"\1"),
    (r"^(\d+)\.0$", r"\1"),  # pandas writes whole numbers so in a column that has gaps
]  # fmt: skip
_DOI = r"^10\.\d[\d.]*/"
_ESCAPED_ADDRESS = r"(?i)doi\.org/10\..*%[0-9a-f]{2}"
# Most ids are spelled so already, and are spared the passes above.
_DOI_SUFFIX = "[!-%'->@-~]*[0-9A-Za-z]"  # with no query, and no punctuation after it
_CLEAN = rf"^(?:(?:W|PMC|CorpusId:)?\d*|10\.\d+/{_DOI_SUFFIX}|[0-9a-f]{{40}})$"
_AFTER_DOI = "./,;:'\"’”"
_OPENING = {")": "(", "]": "[", "}": "{", ">": "<"}

# As a spreadsheet shows long numbers: 1.23457E+07, or 12,345,678.
_SPOILT = re.compile(r"^(\d([.,]\d+)?[Ee]\+\d+|\d{1,3}([,'’ ]\d{3})+|\d{1,3}(\.\d{3}){2,})$")


class SpoiltId(InputError):
    """The reader adds the file."""


def clean_ids(ids: Sequence[str | None] | pa.Array, spoilt: list[str] | None = None) -> pa.Array:
    """Gives each id its one spelling, such as 123, PMC123, W123, CorpusId:123 or a DOI in lower case.

    An id that a spreadsheet has spoilt is an error, unless `spoilt` is given: the id then becomes empty, and
    the message is added to that list.
    """
    ids = pc.fill_null(ids if isinstance(ids, pa.Array) else pa.array(ids, pa.string()), "")
    if not pc.ascii_is_decimal(ids).false_count:
        return ids
    unclean = pc.invert(pc.match_substring_regex(ids, _CLEAN))
    if unclean.true_count:
        ids = pc.replace_with_mask(ids, unclean, _respelled(ids.filter(unclean), spoilt))
    return pc.if_else(pc.match_substring_regex(ids, _DOI), pc.ascii_lower(ids), ids)


def _respelled(ids: pa.Array, spoilt: list[str] | None) -> pa.Array:
    if pc.string_is_ascii(ids).false_count:
        ids = pa.array([unicodedata.normalize("NFKC", each) for each in ids.to_pylist()], pa.string())
    ids = pc.utf8_trim_whitespace(ids)
    quantities = pc.match_substring_regex(ids, _SPOILT.pattern)
    for each in ids.filter(quantities):
        message = f"the id {each} was formatted as a quantity; save ids as plain digits or as text"
        if spoilt is None:
            raise SpoiltId(message)
        spoilt.append(message)
    ids = pc.if_else(quantities, "", ids)
    if (escaped := pc.match_substring_regex(ids, _ESCAPED_ADDRESS)).true_count:
        addresses = [urllib.parse.unquote(each) for each in ids.filter(escaped).to_pylist()]
        ids = pc.replace_with_mask(ids, escaped, pa.array(addresses, pa.string()))
    for pattern, replacement in _SPELLINGS:
        ids = pc.replace_substring_regex(ids, pattern, replacement)
    dois = pc.and_(pc.match_substring_regex(ids, _DOI), pc.match_substring_regex(ids, r"[?&]|[^\w]$"))
    return pc.replace_with_mask(
        ids, dois, pa.array(map(_bare_doi, ids.filter(dois).to_pylist()), pa.string())
    )


def _bare_doi(doi: str) -> str:
    """Without what a sentence or an address puts after it. A DOI may itself hold brackets, in pairs."""
    doi = re.split(r"[?&][\w-]+=", doi, maxsplit=1)[0].rstrip(_AFTER_DOI)
    for _ in _OPENING:
        if doi[-1] in _OPENING and doi.count(doi[-1]) > doi.count(_OPENING[doi[-1]]):
            doi = doi[:-1].rstrip(_AFTER_DOI)
    return doi


def is_spoilt(id: str) -> bool:
    """For a reader that can name the line, which `clean_ids` cannot."""
    return not id.isdigit() and _SPOILT.match(id) is not None


def spelled_as(kind: str, id: str) -> str:
    """An id that is known to be of `kind`, written so that a bare number is not taken for a PMID."""
    return _KINDS[kind][0] + id if id[:1].isdigit() else id


def ids_of_kind(kind: str, ids: pa.Array) -> pa.Array:
    """Cleans a column of ids that are said to be of `kind`. Those that cannot be become empty."""
    if kind == "other":  # a number could be taken for a PMID
        ids = clean_ids(ids, spoilt=[])
        return pc.if_else(kinds_of(id_keys(ids), ids) == OTHER_KIND, ids, "")
    prefix, rest = _KINDS[kind]
    ids = pc.fill_null(pc.ascii_lower(ids) if kind == "doi" else ids, "")
    unclean = pc.invert(pc.match_substring_regex(ids, f"^{prefix}{rest.replace('.+', _DOI_SUFFIX)}$"))
    if not unclean.true_count:
        return ids
    others = clean_ids(ids.filter(unclean), spoilt=[])
    others = pc.if_else(pc.ascii_is_decimal(others), pc.binary_join_element_wise(prefix, others, ""), others)
    return pc.replace_with_mask(ids, unclean, pc.if_else(is_of_kind(kind, others), others, ""))


def is_of_kind(kind: str, ids: pa.Array) -> pa.Array:
    """Whether each clean id has the form of `kind`."""
    return pc.match_substring_regex(ids, "^{}{}$".format(*_KINDS[kind]))


def is_hashed(keys: Keys) -> NDArray[np.bool_]:
    return keys >= 1 << 63


def is_number(keys: Keys) -> NDArray[np.bool_]:
    return keys < 1 << _LETTER_SHIFT


def kinds_of(keys: Keys, ids: pa.Array | None = None) -> NDArray[np.uint8]:
    """Each id's place in KIND_NAMES, by its form. The keys alone tell only PMIDs and OpenAlex's ids."""
    letters = keys >> _LETTER_SHIFT
    kinds = np.full(len(keys), OTHER_KIND, np.uint8)
    kinds[letters == 0] = PMID_KIND
    kinds[letters == ord("W") - ord("@")] = ID_KINDS.index("openalex")
    if ids is not None and is_hashed(keys).any():
        for number, kind in enumerate(ID_KINDS):
            kinds[is_of_kind(kind, ids).to_numpy(zero_copy_only=False)] = number
    return kinds


def ids_of_keys(keys: Keys) -> pa.Array:
    """The ids that these keys spell. One that is a hash gives an empty id."""
    letters = pa.array(["", *string.ascii_uppercase]).take(
        np.where(is_hashed(keys), 0, keys >> _LETTER_SHIFT)
    )
    numbers = pa.array(keys & (1 << _LETTER_SHIFT) - 1).cast(pa.string())
    return pc.if_else(is_hashed(keys), "", pc.binary_join_element_wise(letters, numbers, ""))


def id_keys(ids: pa.Array) -> Keys:
    """The keys of clean ids. An empty id has the key 0, which no other has."""
    assert ids.type == pa.string()
    if not len(ids):
        return np.empty(0, np.uint64)
    _, offsets, data = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    keys = graph.id_keys(bounds, np.frombuffer(data or b"", np.uint8))
    keys[bounds[1:] == bounds[:-1]] = 0
    return keys
