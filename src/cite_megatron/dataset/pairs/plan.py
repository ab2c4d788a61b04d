"""Decides every pair of a dataset, before any text is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cite_megatron._native.matching import TooDenseError
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.pairs.draws import (
    NO_PAIRS,
    Draws,
    Pairs,
    linked_count,
    random_words,
    repeated,
    subseed,
    training_draws,
)
from cite_megatron.dataset.pairs.eligible import divide_by_time
from cite_megatron.dataset.pairs.heldout import MAX_SHARE, choose_heldout, mask_of
from cite_megatron.dataset.pairs.matching import Matcher
from cite_megatron.dataset.pairs.partners import draw_stars, draw_strangers, in_proportion
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.progress import log

_COUNTABLE_EDGES = 20_000_000  # an exact maximum for a larger graph is not worth the wait


@dataclass(frozen=True)
class HeldOut:
    """One share of the held-out papers."""

    papers: np.ndarray  # those that the dataset lists, ascending
    pairs: Pairs


@dataclass(frozen=True)
class PairPlan:
    training: Pairs
    allowed: np.ndarray  # whether training may hold each paper
    scored: HeldOut
    watched: HeldOut
    reserved: int  # how many papers are held out, listed or not
    similarity: dict[str, Any] | None = None


class _Shortage(InputError):
    """The allowed papers do not give the pairs that were asked for."""


class TooFewLinks(_Shortage):
    def __init__(self, available: int, needed: int) -> None:
        super().__init__(f"{needed:,} linked samples are needed, and the corpus has at most {available:,}")
        self.available, self.needed = available, needed


def plan_pairs(draws: Draws, usable: np.ndarray, config: BuildConfig, pairs: int, spare: int = 0) -> PairPlan:
    """`pairs` training pairs, and up to `spare` more. The held-out papers give way if training needs them.

    All negatives are uniform; `with_matches` replaces them.
    """
    corpus, year = draws.corpus, config.heldout_from_year
    trainable, holdable = divide_by_time(corpus, usable, year, draws.threads)
    share, seed = MAX_SHARE if year is None else 1, subseed(config.seed, "held-out papers")
    shares = choose_heldout(draws.sources, holdable, config.heldout_pairs, share, seed)
    chosen = sum(len(each.papers) for each in shares)
    samples = training_draws(draws, config.papers_per_sample)
    while True:
        held = np.concatenate([each.papers for each in shares])
        allowed = trainable & ~mask_of(corpus, held)
        try:
            training = _draw_training(samples, allowed, config, pairs, spare)
            break
        except _Shortage:
            if len(held) == chosen:
                _draw_training(samples, trainable, config, pairs, 0)  # raises if giving way cannot help
            shares = [each.first(len(each.papers) * 3 // 4) for each in shares]
    if len(held) < chosen:
        log.warning("holding out %d papers, not %d: training needs the others", len(held), chosen)
    scored, watched = (_draw_heldout(draws, each.listed(), config) for each in shares)
    found = len(scored.pairs.linked) + len(scored.pairs.negatives)
    if year is not None and config.heldout_pairs > 1 and found == 0:
        raise InputError(
            f"{corpus.path}: too few of its {np.count_nonzero(holdable):,} usable papers from {year} on "
            "cite each other to be held out; lower heldout_from_year"
        )
    if found < config.heldout_pairs - 1:
        log.info("holding out %d pairs, not %d: the corpus has no more to spare", found, config.heldout_pairs)
    return PairPlan(training, allowed, scored, watched, len(held))


def _draw_training(draws: Draws, allowed: np.ndarray, config: BuildConfig, pairs: int, spare: int) -> Pairs:
    corpus, share = draws.corpus, config.linked_share
    needed, wanted = linked_count(pairs, share), linked_count(pairs + spare, share)
    if needed > corpus.edges > _COUNTABLE_EDGES and not config.repeats and draws.form == "abstracts":
        raise TooFewLinks(corpus.edges, needed)
    shares_firsts = config.partners > 1 and wanted > 0
    if shares_firsts:
        linked = draw_stars(draws, allowed, wanted, config)
    else:
        linked = draws.linked(allowed, max(wanted, 1), subseed(config.seed, "linked"), config.damping)
    if len(linked) == 0:
        raise _Shortage(_no_links_message(draws, allowed, config))
    if len(linked) < needed and not config.repeats:
        raise TooFewLinks(len(linked), needed)
    if shares_firsts:
        return _with_strangers(draws, allowed, config, linked, wanted, pairs + spare)
    negatives = draws.unlinked(allowed, pairs + spare - wanted, subseed(config.seed, "unlinked"))
    if len(negatives) < (min(pairs - needed, 1) if config.repeats else pairs - needed):
        advice = "ask for fewer pairs or set repeats=true" if len(negatives) else "add papers to the corpus"
        raise _Shortage(
            f"{corpus.path}: the graph is too dense: {pairs - needed:,} unlinked pairs are needed, "
            f"and it has {len(negatives):,}; {advice}"
        )
    if config.repeats:
        linked, negatives = repeated(linked, wanted), repeated(negatives, pairs + spare - wanted)
    return _tossed(draws, linked[:wanted], negatives, subseed(config.seed, "coins"))


def _with_strangers(
    draws: Draws, allowed: np.ndarray, config: BuildConfig, stars: np.ndarray, wanted: int, pairs: int
) -> Pairs:
    """`stars` are the `wanted` linked ones of so many pairs, or all that there are."""
    stars = repeated(stars, wanted) if config.repeats else stars
    count = (pairs - wanted) * len(stars) // wanted
    firsts = in_proportion(stars, count, config.repeats)[:, 0]
    negatives = draw_strangers(draws, allowed, firsts, config)
    if len(negatives) < len(firsts):
        raise _Shortage(
            f"{draws.corpus.path}: the graph is too dense for partners: some papers are linked with "
            "most others; ask for fewer pairs, raise linked_share, or set partners=1"
        )
    return Pairs(stars[:, :2], stars[:, 2] == 1, repeated(negatives, count))


def _draw_heldout(draws: Draws, papers: np.ndarray, config: BuildConfig) -> HeldOut:
    """As many linked as unlinked, whatever the training share, so that guessing scores one half."""
    held = mask_of(draws.corpus, papers)
    linked = draws.linked(held, config.heldout_pairs // 2, subseed(config.seed, "held-out linked"))
    negatives = draws.unlinked(held, len(linked), subseed(config.seed, "held-out unlinked"))
    coins = subseed(config.seed, "held-out coins")
    return HeldOut(papers, _tossed(draws, linked[: len(negatives)], negatives, coins))


def _tossed(draws: Draws, linked: np.ndarray, negatives: np.ndarray, seed: int) -> Pairs:
    """A coin decides which paper of a linked pair comes first. A passage always does."""
    first_cites = (random_words(seed, len(linked)) >> 63 == 1) | (draws.form == "passages")
    return Pairs(np.where(first_cites[:, None], linked, linked[:, ::-1]), first_cites, negatives)


def with_matches(plan: PairPlan, draws: Draws, config: BuildConfig) -> PairPlan:
    """`plan` has uniform negatives. Stand-ins come last, so that asking for them changes no other pair."""
    matcher = Matcher(draws.corpus, config.matching, draws.threads)

    def match(pairs: Pairs, papers: np.ndarray, count: int, avoid: np.ndarray, purpose: str) -> np.ndarray:
        if count == 0:
            return NO_PAIRS
        if len(pairs.linked) == 0:
            raise SettingsError("there is no linked pair to match; raise pairs or linked_share")
        if keep_first := config.partners > 1 and papers is plan.allowed:  # held-out pairs have no partners
            linked = in_proportion(pairs.linked, count, config.repeats)
        else:
            linked = repeated(pairs.linked, min(count, draws.corpus.edges) if config.repeats else count)
        seed = subseed(config.seed, purpose)
        matched = matcher.match(linked.astype(np.uint32), papers, seed, avoid.astype(np.uint32), keep_first)
        return repeated(matched.astype(np.int64), count)

    def rematched(share: HeldOut) -> HeldOut:
        pairs, held = share.pairs, mask_of(draws.corpus, share.papers)
        if config.negatives == "matched":
            found = _as_many(lambda n: match(pairs, held, n, NO_PAIRS, "negatives"), len(pairs.linked))
            kept = slice(len(found))
            pairs = Pairs(pairs.linked[kept], pairs.first_cites[kept], found, spares=pairs.negatives[kept])
        if config.stand_ins:
            found = _as_many(lambda n: match(pairs, held, n, pairs.negatives, "stand-ins"), len(pairs.linked))
            pairs = replace(pairs, stand_ins=found)
        return HeldOut(share.papers, pairs)

    training = plan.training
    if config.negatives == "matched":
        found = match(training, plan.allowed, len(training.negatives), NO_PAIRS, "negatives")
        training = replace(training, negatives=found)
    if config.stand_ins:
        found = match(training, plan.allowed, len(training.linked), training.negatives, "stand-ins")
        training = replace(training, stand_ins=found)
    matched = [training.negatives if config.negatives == "matched" else NO_PAIRS, training.stand_ins]
    kinds = training.linked, np.concatenate(matched), plan.training.negatives
    similarity = matcher.summary(*(kind.astype(np.uint32) for kind in kinds))
    scored, watched = rematched(plan.scored), rematched(plan.watched)
    return replace(plan, training=training, scored=scored, watched=watched, similarity=similarity)


def _as_many(match: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """The held-out papers are few, and may have too few unlinked pairs to give `count` matches."""
    while True:
        try:
            return match(count)
        except TooDenseError:
            count //= 2


def _no_links_message(draws: Draws, allowed: np.ndarray, config: BuildConfig) -> str:
    corpus = draws.corpus
    if corpus.edges == 0:
        return (
            f"none of the corpus's {corpus.papers:,} papers cites another; add more papers, or add citations "
            "with `cite-megatron ingest --citations FILE`"
        )
    if draws.form == "passages" and len(draws.sources.passage_links) == 0:
        return (
            f"{corpus.path}: has no citing passages; ingest PubMed Central JATS files, or use form=abstracts"
        )
    link = "citation" if config.papers_per_sample == 2 else f"chain of {config.papers_per_sample} papers"
    further = " and have a title" if draws.sources.template.title_alone else ""
    further += "" if config.heldout_from_year is None else f" and are from before {config.heldout_from_year}"
    return (
        f"no {link} is left among the {np.count_nonzero(allowed):,} papers that pass the filters and "
        f"exclusions{further}; relax them"
    )
