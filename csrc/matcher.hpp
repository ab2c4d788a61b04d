// For each linked pair, a pair of about the same similarity in which neither paper cites the other.
//
// A match keeps one paper of its linked pair, in the same position, and replaces the other. Only when
// neither paper has a free partner left are both replaced. Matches are distinct, use allowed papers only,
// are none of `avoided`, and do not depend on the number of threads. Pairs are flat: (2i, 2i + 1).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "csr.hpp"
#include "error.hpp"
#include "terms.hpp"

namespace cite {

class TooDense : public Error {
 public:
  using Error::Error;
};

struct MatchSettings {
  uint64_t seed = 0;
  double tolerance = 0.05;  // the search ends at a similarity within this share of the linked pair's
  unsigned searches = 4;    // otherwise the nearest is taken after this many searches
  unsigned threads = 1;
  bool keep_first = false;  // always replace the second paper, and throw TooDense rather than both
};

std::vector<uint32_t> match_pairs(const TermVectors& vectors, const Csr& graph,
                                  std::span<const uint32_t> linked, std::span<const uint32_t> allowed_papers,
                                  std::span<const uint32_t> avoided, const MatchSettings& settings);

}  // namespace cite
