#include "edge_sampler.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <tuple>

#include "candidates.hpp"
#include "error.hpp"
#include "parallel.hpp"
#include "rng.hpp"
#include "shuffle.hpp"

namespace cite {
namespace {

enum Stream : uint64_t { kMarks = 0x65646765, kOrder, kArrivals };
constexpr double kSpare = 1.1;  // drawn beyond the need, so that one round is usually enough

void mark_at_random(std::span<uint64_t> marks, uint64_t edges, uint64_t count, Rng& rng) {
  std::array<uint64_t, 64> drawn;  // a batch at a time, so that their cache misses overlap
  while (count > 0) {
    const auto batch = std::span(drawn).first(std::min<uint64_t>(count, drawn.size()));
    for (uint64_t& edge : batch) __builtin_prefetch(&marks[(edge = rng.below(edges)) / 64], 1);
    for (const uint64_t edge : batch) mark(marks, edge);
    count -= batch.size();
  }
}

// Marks random edges in a bitmap until enough of them are usable. No edge is favoured at any step, so a
// random `count` of those marked is a uniform draw; and reading them in stored order spares a search each.
std::vector<Edge> draw_uniform(const Candidates& candidates, uint64_t count, uint64_t seed,
                               unsigned threads) {
  std::vector<uint64_t> marks(candidates.edges() / 64 + 1);
  Rng rng(seed, kMarks, 0);
  std::vector<Edge> found;
  uint64_t made = 0;
  const auto reachable = static_cast<double>(candidates.edges_from_allowed());
  for (double wanted = static_cast<double>(count) * kSpare + 64;;) {
    const bool all = wanted >= reachable;
    if (all)
      candidates.mark_edges_from_allowed(marks);
    else
      mark_at_random(marks, candidates.edges(), static_cast<uint64_t>(wanted) - made, rng);
    made = static_cast<uint64_t>(wanted);
    found = gather<Edge>(candidates.blocks(), threads, [&](uint64_t block) {
      return candidates.collect(block, [&](uint64_t word) { return marks[word]; });
    });
    if (all || found.size() >= count) break;
    wanted *= std::min(16.0, kSpare * static_cast<double>(count) / static_cast<double>(found.size() + 1));
    wanted += 64;
  }
  Rng order(seed, kOrder, 0);
  shuffle(std::span(found), order);
  found.resize(std::min<uint64_t>(found.size(), count));
  return found;
}

// Each citation arrives after an exponential wait whose rate is its weight, and the first `count` to arrive
// are a weighted draw without replacement (Efraimidis and Spirakis). Only early arrivals are ever stored.
std::vector<Edge> draw_damped(const Candidates& candidates, uint64_t papers, uint64_t count, double damping,
                              uint64_t seed, unsigned threads) {
  std::vector<uint32_t> citations(papers);
  parallel_blocks(candidates.blocks(), threads, [&](uint64_t block, unsigned) {
    for (const Edge edge : candidates.collect(block, kAllMarked)) {
      std::atomic_ref(citations[edge.cited]).fetch_add(1, std::memory_order_relaxed);
    }
  });
  std::vector<float> weights(papers);
  double total_weight = 0;
  uint64_t usable = 0;
  for (uint64_t paper = 0; paper < papers; ++paper) {
    if (citations[paper] == 0) continue;
    weights[paper] = static_cast<float>(std::pow(citations[paper], -damping));
    total_weight += static_cast<double>(weights[paper]) * citations[paper];
    usable += citations[paper];
  }
  count = std::min(count, usable);
  if (count == 0) return {};

  using Arrival = std::tuple<double, uint32_t, uint32_t>;
  std::vector<Arrival> arrivals;
  for (double until = (static_cast<double>(count) * kSpare + 64) / total_weight; arrivals.size() < count;
       until *= 4) {
    arrivals = gather<Arrival>(candidates.blocks(), threads, [&](uint64_t block) {
      Rng rng(seed, kArrivals, block);
      std::vector<Arrival> early;
      for (const Edge edge : candidates.collect(block, kAllMarked)) {
        const double chance = rng.unit(), weight = weights[edge.cited];
        if (chance > until * weight) continue;  // the wait is at least chance / weight
        const double wait = -std::log1p(-chance) / weight;
        if (wait <= until) early.emplace_back(wait, edge.citing, edge.cited);
      }
      return early;
    });
  }
  std::ranges::sort(arrivals);
  std::vector<Edge> found(count);
  for (uint64_t i = 0; i < count; ++i) found[i] = {std::get<1>(arrivals[i]), std::get<2>(arrivals[i])};
  Rng order(seed, kOrder, 0);
  shuffle(std::span(found), order);
  return found;
}

}  // namespace

std::vector<Edge> sample_edges(const Csr& graph, std::span<const bool> allowed, uint64_t count,
                               double damping, uint64_t seed, unsigned threads) {
  if (!(damping >= 0 && damping <= 2)) throw Error("damping must be between 0 and 2");
  const Candidates candidates(graph, allowed);
  if (count == 0) return {};
  return damping == 0 ? draw_uniform(candidates, count, seed, threads)
                      : draw_damped(candidates, graph.papers(), count, damping, seed, threads);
}

}  // namespace cite
