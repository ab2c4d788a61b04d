#include "partner_sampler.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <unordered_set>

#include "candidates.hpp"
#include "error.hpp"
#include "pair_set.hpp"
#include "parallel.hpp"
#include "rng.hpp"
#include "shuffle.hpp"

namespace cite {
namespace {

enum Stream : uint64_t { kCoins = 0x73746172, kLots, kMembers, kStrangers };
constexpr uint64_t kPapersPerBlock = 1 << 14;
constexpr uint64_t kBlocksPerRound = 32;
constexpr uint64_t kLinksAhead = 16;
constexpr unsigned kDrawsBeforeListing = 64;

struct Star {
  double lot;
  uint32_t paper, size;
  auto operator<=>(const Star&) const = default;
};

std::vector<Link> links_of(const Candidates& candidates, uint64_t block, uint64_t seed) {
  const uint64_t key = Rng(seed, kCoins, 0).next();
  const std::vector<Edge> edges = candidates.collect(block, kAllMarked);
  std::vector<Link> links(edges.size());
  std::ranges::transform(edges, links.begin(), [&](Edge edge) {
    const uint32_t cites = mix((uint64_t{edge.citing} << 32 | edge.cited) ^ key) >> 63;
    const uint32_t swap = (edge.citing ^ edge.cited) * (1 - cites);
    return Link{edge.citing ^ swap, edge.cited ^ swap, cites};
  });
  return links;
}

// The stars with the lowest lots, which hold `count` citations or all. Only low lots are ever stored.
std::vector<Star> lowest_stars(std::span<const uint32_t> owned, uint64_t count, uint32_t size, uint64_t seed,
                               unsigned threads) {
  const auto total = static_cast<double>(std::accumulate(owned.begin(), owned.end(), uint64_t{1}));
  const uint64_t blocks = (owned.size() + kPapersPerBlock - 1) / kPapersPerBlock;
  for (double below = (1.1 * static_cast<double>(count) + 64 * size) / total;; below *= 2) {
    auto stars = gather<Star>(blocks, threads, [&](uint64_t block) {
      Rng rng(seed, kLots, block);
      std::vector<Star> low;
      const uint64_t end = std::min<uint64_t>(owned.size(), (block + 1) * kPapersPerBlock);
      for (uint64_t paper = block * kPapersPerBlock; paper < end; ++paper) {
        for (uint32_t left = owned[paper]; left > 0;) {
          const Star star{rng.unit(), static_cast<uint32_t>(paper), std::min(left, size)};
          if (star.lot < below) low.push_back(star);
          left -= star.size;
        }
      }
      return low;
    });
    std::ranges::sort(stars);
    uint64_t missing = count, kept = 0;
    for (; kept < stars.size() && missing > 0; ++kept) {
      stars[kept].size = static_cast<uint32_t>(std::min<uint64_t>(stars[kept].size, missing));
      missing -= stars[kept].size;
    }
    stars.resize(kept);
    if (missing == 0 || below >= 1) return stars;
  }
}

// For each paper, `needed` of its `owned` links, each taken with the chance that keeps the draw uniform
// (Knuth's selection sampling). Both are counted down. They come back in random order.
std::vector<Link> choose_links(const Candidates& candidates, std::vector<uint32_t> owned,
                               std::span<uint32_t> needed, uint64_t seed, unsigned threads) {
  const std::vector<bool> wanted(needed.begin(), needed.end());
  std::vector<Link> chosen;
  Rng rng(seed, kMembers, 0);
  for (uint64_t start = 0; start < candidates.blocks(); start += kBlocksPerRound) {
    const uint64_t blocks = std::min(kBlocksPerRound, candidates.blocks() - start);
    const auto offered = gather<Link>(blocks, threads, [&](uint64_t block) {
      auto links = links_of(candidates, start + block, seed);
      std::erase_if(links, [&](Link link) { return !wanted[link.first]; });
      return links;
    });
    for (const Link link : offered) {
      if (rng.below(owned[link.first]--) >= needed[link.first]) continue;
      --needed[link.first];
      chosen.push_back(link);
    }
  }
  shuffle(std::span(chosen), rng);
  return chosen;
}

}  // namespace

std::vector<Link> sample_stars(const Csr& graph, std::span<const bool> allowed, uint64_t count, uint32_t size,
                               uint64_t seed, unsigned threads) {
  if (size == 0) throw Error("a star needs room for a citation");
  const Candidates candidates(graph, allowed);
  std::vector<uint32_t> owned(graph.papers());
  parallel_blocks(candidates.blocks(), threads, [&](uint64_t block, unsigned) {
    const auto links = links_of(candidates, block, seed);
    for (uint64_t at = 0; at < links.size(); ++at) {
      __builtin_prefetch(&owned[links[std::min(at + kLinksAhead, links.size() - 1)].first], 1);
      std::atomic_ref(owned[links[at].first]).fetch_add(1, std::memory_order_relaxed);
    }
  });
  const std::vector<Star> stars = lowest_stars(owned, count, size, seed, threads);
  std::vector<uint32_t> needed(graph.papers());
  for (const Star star : stars) needed[star.paper] += star.size;
  std::vector<Link> chosen = choose_links(candidates, std::move(owned), needed, seed, threads);

  std::ranges::stable_sort(chosen, {}, &Link::first);
  std::vector<uint32_t>& next = needed;
  for (uint64_t at = chosen.size(); at-- > 0;) next[chosen[at].first] = static_cast<uint32_t>(at);
  std::vector<Link> dealt;
  dealt.reserve(chosen.size());
  for (const Star star : stars) {
    for (uint32_t member = 0; member < star.size; ++member) dealt.push_back(chosen[next[star.paper]++]);
  }
  return dealt;
}

std::vector<uint32_t> sample_strangers(const Csr& graph, std::span<const uint32_t> firsts,
                                       std::span<const uint32_t> papers, uint64_t seed) {
  std::vector<uint32_t> found;
  if (papers.empty()) return found;
  found.reserve(2 * firsts.size());
  PairSet seen(firsts.size());
  std::unordered_set<uint32_t> exhausted;
  std::vector<uint32_t> listed;
  Rng rng(seed, kStrangers, 0);
  for (const uint32_t first : firsts) {
    if (exhausted.contains(first)) continue;
    const auto take = [&](uint32_t other) {
      if (other == first || graph.linked(first, other) || !seen.insert(first, other)) return false;
      found.insert(found.end(), {first, other});
      return true;
    };
    unsigned draws = 0;
    while (draws < kDrawsBeforeListing && !take(papers[rng.below(papers.size())])) ++draws;
    if (draws < kDrawsBeforeListing) continue;
    listed.assign(papers.begin(), papers.end());
    shuffle(std::span(listed), rng);
    if (std::ranges::none_of(listed, take)) exhausted.insert(first);
  }
  return found;
}

}  // namespace cite
