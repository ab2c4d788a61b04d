"""Seeded, made-up papers whose words, MeSH terms and citations follow topics. They say nothing true."""

import gzip
import itertools
import random
from pathlib import Path
from typing import NamedTuple

from cite_megatron.folders.files import atomic_file


class _Topic(NamedTuple):
    disease: str
    organ: str
    markers: tuple[str, ...]
    treatments: tuple[str, ...]
    outcomes: tuple[str, ...]


def _topic(disease: str, organ: str, *lists: str) -> _Topic:
    return _Topic(disease, organ, *(tuple(words.split(", ")) for words in lists))


_TOPICS = [
    _topic(
        "dementia", "brain", "amyloid, tau, dopamine", "music, exercise, lithium", "memory, sleep, speech"
    ),
    _topic(
        "diabetes",
        "pancreas",
        "glucose, insulin, leptin",
        "fasting, metformin, fibre",
        "weight, thirst, vision",
    ),
    _topic(
        "asthma",
        "lung",
        "histamine, mucus, pollen",
        "steroids, oxygen, swimming",
        "cough, breathing, airflow",
    ),
    _topic(
        "hypertension",
        "heart",
        "sodium, renin, cholesterol",
        "statins, walking, aspirin",
        "pulse, stroke, pressure",
    ),
    _topic(
        "arthritis", "joint", "collagen, calcium, urate", "surgery, heat, stretching", "pain, grip, stiffness"
    ),
    _topic(
        "hepatitis",
        "liver",
        "bile, albumin, ferritin",
        "vaccines, interferon, coffee",
        "jaundice, fatigue, scarring",
    ),
    _topic(
        "leukemia",
        "marrow",
        "platelet, kinase, antigen",
        "radiation, antibodies, grafts",
        "relapse, survival, bleeding",
    ),
    _topic(
        "malaria",
        "blood",
        "parasite, iron, hemoglobin",
        "quinine, nets, spraying",
        "fever, anemia, infection",
    ),
]
_PEOPLE = ("adults", "children", "patients", "women", "men", "volunteers", "twins", "athletes")
_CHANGES = ("improved", "worsened", "changed", "stabilised")
_OPENINGS = (
    "We studied {marker} in {count} {people} with {disease}.",
    "The role of {marker} in {disease} was tested in {count} {people}.",
    "This trial gave {treatment} to {count} {people} with {disease}.",
)
_SENTENCES = (
    "Levels of {marker} in the {organ} fell by {percent} percent after {treatment}.",
    "After {weeks} weeks of {treatment}, {outcome} {change} in {percent} percent.",
    "High {marker} predicted {outcome} within {weeks} months.",
    "In {people} with {disease}, {outcome} {change} with {treatment}.",
    "Scans of the {organ} linked {marker} to {outcome}.",
    "These results support {treatment} for {disease}.",
)
_FIRST_PMID = 900_000_001  # far above any real one
_PROLOG = (
    '<?xml version="1.0" encoding="utf-8"?>\n'
    "<!-- Synthetic records made by cite_megatron. No paper here exists. -->\n<PubmedArticleSet>\n"
)


def write_synthetic_pubmed(
    folder: str | Path,
    papers: int,
    seed: int = 0,
    *,
    words: int = 40,
    references: int = 6,
    papers_per_file: int = 1000,
) -> list[Path]:
    """Writes gzipped PubMed XML. Abstracts have about `words` words, and PMIDs count up from 900000001.

    Each paper cites about `references` earlier ones, nine in ten of them on its own topic.
    """
    rng = random.Random(seed)
    earlier: dict[object, list[int]] = {}  # PMIDs by topic, and by topic and marker
    Path(folder).mkdir(parents=True, exist_ok=True)
    written: list[Path] = []
    for start in range(0, papers, papers_per_file):
        records = []
        for number in range(start, min(start + papers_per_file, papers)):
            pmid, topic = _FIRST_PMID + number, rng.choice(_TOPICS)
            marker = rng.choice(topic.markers)
            close, near = earlier.setdefault((topic, marker), []), earlier.setdefault(topic, [])
            pools = rng.choices(
                [close, near, range(_FIRST_PMID, pmid)], [6, 3, 1], k=rng.randint(0, 2 * references)
            )
            cited = sorted({rng.choice(pool) for pool in pools if pool})
            year = 1990 + 35 * number // papers
            records.append(_record(rng, pmid, year, topic, marker, cited, words))
            close.append(pmid)
            near.append(pmid)
        written.append(Path(folder) / f"synthetic{len(written) + 1:04}.xml.gz")
        with atomic_file(written[-1]) as partial:
            xml = _PROLOG + "".join(records) + "</PubmedArticleSet>\n"
            partial.write_bytes(gzip.compress(xml.encode(), compresslevel=1, mtime=0))
    return written


def _record(
    rng: random.Random, pmid: int, year: int, topic: _Topic, marker: str, cited: list[int], words: int
) -> str:
    treatment, people = rng.choice(topic.treatments), rng.choice(_PEOPLE)
    sentences: list[str] = []
    remaining = words * rng.uniform(0.7, 1.3) - 4  # the last sentence overshoots by about four
    forms = itertools.cycle(rng.sample(_SENTENCES, len(_SENTENCES)))
    while remaining > 0 or not sentences:
        sentence = (next(forms) if sentences else rng.choice(_OPENINGS)).format(
            disease=topic.disease,
            organ=topic.organ,
            marker=marker,
            treatment=treatment,
            people=people,
            outcome=rng.choice(topic.outcomes),
            change=rng.choice(_CHANGES),
            count=rng.randint(20, 9999),
            percent=rng.randint(2, 98),
            weeks=rng.randint(2, 52),
        )
        sentences.append(sentence)
        remaining -= sentence.count(" ") + 1
    mesh = "".join(
        f"<MeshHeading><DescriptorName>{term.title()}</DescriptorName></MeshHeading>"
        for term in ("humans", topic.disease, topic.organ, marker, treatment)
    )
    references = "".join(
        "<Reference><Citation>Synthetic reference.</Citation><ArticleIdList>"
        f'<ArticleId IdType="pubmed">{other}</ArticleId></ArticleIdList></Reference>'
        for other in cited
    )
    return (
        f'<PubmedArticle><MedlineCitation><PMID Version="1">{pmid}</PMID><Article><Journal><JournalIssue>'
        f"<PubDate><Year>{year}</Year></PubDate></JournalIssue><Title>Synthetic Journal</Title></Journal>"
        f"<ArticleTitle>A synthetic study of {marker} and {treatment} in {topic.disease}.</ArticleTitle>"
        f"<Abstract><AbstractText>{' '.join(sentences)}</AbstractText></Abstract><Language>eng</Language>"
        "<PublicationTypeList><PublicationType>Journal Article</PublicationType></PublicationTypeList>"
        f"</Article><MeshHeadingList>{mesh}</MeshHeadingList></MedlineCitation>"
        f"<PubmedData><ReferenceList>{references}</ReferenceList></PubmedData></PubmedArticle>\n"
    )
