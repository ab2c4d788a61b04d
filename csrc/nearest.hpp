// For each of many queries, exactly the most similar papers of a corpus that is read once and never held.
//
// The queries are indexed, and the papers stream past them. Memory grows with the queries alone. A paper that
// shares no term with a query is never kept. Of equally similar papers the earlier wins, so the result does
// not depend on the number of threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "terms.hpp"

namespace cite {

class Nearest {
 public:
  // `queries` has counted the corpus and holds the queries. Each takes no paper past its `last_years`.
  Nearest(const TermVectors& queries, std::span<const int16_t> last_years, uint32_t count, unsigned threads);

  void offer(uint32_t first_paper, const Strings& texts, const Strings& headings,
             std::span<const int16_t> years);

  struct Found {
    std::vector<uint32_t> papers;
    std::vector<float> cosines;
  };
  // The most similar first.
  Found of(uint32_t query) const;

 private:
  struct Posting {
    uint32_t query;
    uint32_t weight;
  };

  void weigh(uint32_t paper, int16_t year, std::span<const uint32_t> vector, std::span<uint32_t> sums);
  void keep(uint32_t query, uint32_t paper, uint32_t similarity);

  const TermVectors& queries_;
  std::vector<int16_t> last_years_;
  uint32_t count_;
  std::vector<uint64_t> starts_;  // of each term's postings
  std::vector<Posting> postings_;
  std::vector<std::atomic<uint32_t>> floors_;  // a less similar paper cannot be kept
  std::vector<std::vector<uint64_t>> heaps_;   // the worst kept paper is on top
  std::mutex heaps_mutex_;
  std::vector<std::vector<uint32_t>> sums_;  // for each thread, its paper's similarity to each query
};

}  // namespace cite
