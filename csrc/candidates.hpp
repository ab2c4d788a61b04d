// Reads the citations that a sampler may draw: those whose two papers are both allowed.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "csr.hpp"
#include "edge_sampler.hpp"
#include "parallel.hpp"

namespace cite {

constexpr uint64_t kEdgesPerBlock = 1 << 17;
constexpr uint64_t kNearPapers = 8;

inline void mark(std::span<uint64_t> marks, uint64_t edge) { marks[edge / 64] |= uint64_t{1} << (edge % 64); }

// The citations that may be drawn, visited block by block in the order they are stored.
class Candidates {
 public:
  Candidates(const Csr& graph, std::span<const bool> allowed) : graph_(graph), allowed_(allowed) {
    if (allowed.size() != graph.papers()) Csr::damaged();
  }

  uint64_t edges() const { return graph_.edges(); }
  uint64_t blocks() const { return (edges() + kEdgesPerBlock - 1) / kEdgesPerBlock; }

  // The citations that allowed papers make, which are few if those papers are.
  uint64_t edges_from_allowed() const {
    const auto offsets = graph_.offsets();
    uint64_t total = 0;
    for (uint64_t paper = 0; paper < graph_.papers(); ++paper) {
      total += allowed_[paper] * (static_cast<uint64_t>(offsets[paper + 1]) - offsets[paper]);
    }
    return std::min(total, edges());
  }

  void mark_edges_from_allowed(std::span<uint64_t> marks) const {
    for (uint32_t paper = 0; paper < graph_.papers(); ++paper) {
      if (!allowed_[paper]) continue;
      for (const uint32_t& cited : graph_.row(paper)) mark(marks, &cited - graph_.targets().data());
    }
  }

  // Those of a block whose bit is set in marks(w), the word for edges 64 w to 64 w + 63.
  template <class Marks>
  std::vector<Edge> collect(uint64_t block, Marks&& marks) const {
    const uint64_t begin = block * kEdgesPerBlock, end = std::min(begin + kEdgesPerBlock, edges());
    std::vector<uint64_t> marked;
    for (uint64_t base = begin; base < end; base += 64) {
      for (uint64_t bits = marks(base / 64); bits != 0; bits &= bits - 1) {
        const uint64_t edge = base + std::countr_zero(bits);
        if (edge >= end) break;
        __builtin_prefetch(&graph_.targets()[edge]);
        marked.push_back(edge);
      }
    }
    std::vector<Edge> found = locate(marked);
    keep_usable(found);
    return found;
  }

 private:
  std::vector<Edge> locate(std::span<const uint64_t> marked) const {
    std::vector<Edge> found(marked.size());
    if (marked.empty()) return found;
    const auto ends = graph_.offsets().subspan(1);
    // Not upper_bound, which may assume an order that a damaged file lacks.
    uint64_t citing = 0;
    for (uint64_t step = std::bit_floor(ends.size()); step > 0; step /= 2) {
      const uint64_t next = citing + step;
      if (next < ends.size() && static_cast<uint64_t>(ends[next - 1]) <= marked[0]) citing = next;
    }
    for (uint64_t i = 0; i < marked.size(); ++i) {
      const auto passed = [&](int64_t end) { return static_cast<uint64_t>(end) <= marked[i]; };
      // The next citing paper is usually near, and counting has no branch to mispredict.
      if (citing + kNearPapers <= ends.size()) {
        for (const int64_t end : ends.subspan(citing).first<kNearPapers>()) citing += passed(end);
      }
      while (passed(ends[citing])) ++citing;  // the last end is edges()
      const uint32_t cited = graph_.targets()[marked[i]];
      if (cited >= graph_.papers()) Csr::damaged();
      __builtin_prefetch(&allowed_[cited]);
      if (citing < cited) __builtin_prefetch(&graph_.offsets()[cited]);
      found[i] = {static_cast<uint32_t>(citing), cited};
    }
    return found;
  }

  void keep_usable(std::vector<Edge>& found) const {
    std::erase_if(found, [&](Edge edge) { return !allowed_[edge.citing] || !allowed_[edge.cited]; });
    // Most citations point to an earlier node, and those need no look at the other paper's references.
    for (const Edge edge : found) {
      if (edge.citing < edge.cited) __builtin_prefetch(graph_.row(edge.cited).data());
    }
    std::erase_if(
        found, [&](Edge edge) { return edge.citing <= edge.cited && graph_.cites(edge.cited, edge.citing); });
  }

  const Csr& graph_;
  std::span<const bool> allowed_;
};

constexpr auto kAllMarked = [](uint64_t) { return ~uint64_t{0}; };

// The results of body(block), one after another.
template <class T, class Body>
std::vector<T> gather(uint64_t blocks, unsigned threads, Body&& body) {
  std::vector<std::vector<T>> parts(blocks);
  parallel_blocks(blocks, threads, [&](uint64_t block, unsigned) { parts[block] = body(block); });
  uint64_t total = 0;
  for (const auto& part : parts) total += part.size();
  std::vector<T> joined;
  joined.reserve(total);
  for (const auto& part : parts) joined.insert(joined.end(), part.begin(), part.end());
  return joined;
}

}  // namespace cite
