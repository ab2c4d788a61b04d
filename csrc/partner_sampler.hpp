// Draws pairs that share their first papers.
//
// A coin gives each citation to one of its two papers, which comes first in the pair. A paper's citations are
// dealt at random into stars, and stars are drawn uniformly. So every citation is as likely as in a draw of
// single pairs, either way round, and a paper with few links is not left out.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "csr.hpp"

namespace cite {

struct Link {
  uint32_t first, second, first_cites;
  bool operator==(const Link&) const = default;
};

// Returns `count` citations, or all if there are fewer: one star of up to `size` after another, in random
// order. Two papers that cite each other count once.
std::vector<Link> sample_stars(const Csr& graph, std::span<const bool> allowed, uint64_t count, uint32_t size,
                               uint64_t seed, unsigned threads);

// Returns a, b, a, b ... with each of `firsts` as a, and as b a uniform draw among those of `papers` that
// have no link to it. No two hold the same papers, and a first paper that has no such b left is passed over.
std::vector<uint32_t> sample_strangers(const Csr& graph, std::span<const uint32_t> firsts,
                                       std::span<const uint32_t> papers, uint64_t seed);

}  // namespace cite
