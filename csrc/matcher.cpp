#include "matcher.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <unordered_set>

#include "error.hpp"
#include "parallel.hpp"
#include "postings.hpp"
#include "rng.hpp"

namespace cite {
namespace {

constexpr uint64_t kMatchStream = 0x6d61746368;  // "match"; each round adds its number
constexpr size_t kBlockPairs = 256;
constexpr unsigned kDrawnCandidates = 32;
constexpr unsigned kUniformCandidates = 8;
constexpr unsigned kNearestCandidates = 48;
constexpr size_t kPostingsPerTerm = 192;
constexpr unsigned kLastResortDraws = 100'000;
constexpr auto kTooDense =
    "the graph is too dense to give every linked pair a non-cited match; ask for fewer pairs";

using Pair = std::array<uint32_t, 2>;

uint64_t unordered_key(Pair pair) {
  return uint64_t{std::min(pair[0], pair[1])} << 32 | std::max(pair[0], pair[1]);
}

struct Shared {
  const TermVectors& vectors;
  const Csr& graph;
  const Postings& postings;
  std::span<const uint32_t> allowed;
  const std::unordered_set<uint64_t>& taken;
  const MatchSettings& settings;
};

// One thread's search. Cheap random candidates settle most pairs; a pair more alike than those needs the
// papers that share several key terms with the kept one.
class Search {
 public:
  explicit Search(const Shared& shared) : shared_(shared) {}

  Pair match(Pair linked, Rng rng) {
    probe_.load(shared_.vectors[linked[0]]);
    target_ = probe_.similarity(shared_.vectors[linked[1]]);
    const auto close_enough = static_cast<uint32_t>(shared_.settings.tolerance * target_);
    best_.reset();
    best_distance_ = std::numeric_limits<uint32_t>::max();

    const bool keep_first = shared_.settings.keep_first;
    unsigned kept = keep_first ? 0 : rng.below(2);
    for (unsigned search = 0; search < shared_.settings.searches; ++search, kept ^= !keep_first) {
      probe_.load(shared_.vectors[linked[kept]]);
      draw_candidates(linked[kept], rng);
      weigh_candidates(linked, kept);
      if (best_distance_ <= close_enough) break;
      nearest_candidates(linked[kept], rng);
      weigh_candidates(linked, kept);
      if (best_distance_ <= close_enough) break;
    }
    if (best_) return *best_;
    return keep_first ? any_free_partner(linked[0], rng) : any_free_pair(rng);
  }

 private:
  static constexpr size_t kTallySlots = 8192;
  static_assert(kTallySlots > 2 * kKeyTerms * kPostingsPerTerm);

  uint32_t any_paper(Rng& rng) const { return shared_.allowed[rng.below(shared_.allowed.size())]; }

  bool is_free(Pair pair) const {
    return pair[0] != pair[1] && !shared_.graph.linked(pair[0], pair[1]) &&
           !shared_.taken.contains(unordered_key(pair));
  }

  void draw_candidates(uint32_t paper, Rng& rng) {
    candidates_.clear();
    for (unsigned draw = 0; draw < kUniformCandidates; ++draw) candidates_.push_back(any_paper(rng));
    for (unsigned draw = 0; draw < kDrawnCandidates; ++draw) {
      const auto papers = shared_.postings[term_of(shared_.vectors[paper][draw % kKeyTerms])];
      if (!papers.empty()) candidates_.push_back(papers[rng.below(papers.size())]);
    }
  }

  // Long lists are read in part, all from the same paper onwards, so that they can still overlap.
  void nearest_candidates(uint32_t paper, Rng& rng) {
    const uint32_t from = any_paper(rng);
    tallies_.clear();
    slots_.fill(0);
    for (const uint32_t entry : shared_.vectors[paper].first(kKeyTerms)) {
      auto papers = shared_.postings[term_of(entry)];
      if (papers.size() > kPostingsPerTerm) {
        const size_t start = std::ranges::lower_bound(papers, from) - papers.begin();
        papers = papers.subspan(std::min(start, papers.size() - kPostingsPerTerm), kPostingsPerTerm);
      }
      for (const uint32_t other : papers) tally(other, weight_of(entry));
    }
    const auto end = tallies_.begin() + std::min<size_t>(tallies_.size(), kNearestCandidates);
    std::nth_element(tallies_.begin(), end, tallies_.end(), std::greater());
    std::sort(tallies_.begin(), end);  // the order that nth_element leaves differs between libraries
    candidates_.assign(tallies_.begin(), end);
  }

  // A tally is a score above a paper, so that tallies sort by score.
  void tally(uint32_t paper, uint32_t weight) {
    size_t slot = (paper * 0x9e3779b1u >> 16) % kTallySlots;
    while (slots_[slot] && static_cast<uint32_t>(tallies_[slots_[slot] - 1]) != paper) {
      slot = (slot + 1) % kTallySlots;
    }
    if (!slots_[slot]) {
      tallies_.push_back(paper);
      slots_[slot] = tallies_.size();
    }
    tallies_[slots_[slot] - 1] += uint64_t{weight} << 32;
  }

  void weigh_candidates(Pair pair, unsigned kept) {
    for (const uint32_t paper : candidates_) shared_.vectors.prefetch(paper);
    for (const uint32_t paper : candidates_) {
      const uint32_t similarity = probe_.similarity(shared_.vectors[paper]);
      const uint32_t distance = std::max(similarity, target_) - std::min(similarity, target_);
      pair[kept ^ 1] = paper;
      if (distance < best_distance_ && is_free(pair)) {
        best_ = pair;
        best_distance_ = distance;
      }
    }
  }

  Pair any_free_partner(uint32_t first, Rng& rng) const {
    const auto allowed = shared_.allowed;
    const size_t start = rng.below(allowed.size());
    for (size_t step = 0; step < allowed.size(); ++step) {
      const Pair pair{first, allowed[(start + step) % allowed.size()]};
      if (is_free(pair)) return pair;
    }
    throw TooDense(kTooDense);
  }

  Pair any_free_pair(Rng& rng) const {
    for (unsigned draw = 0; draw < kLastResortDraws; ++draw) {
      const Pair pair{any_paper(rng), any_paper(rng)};
      if (is_free(pair)) return pair;
    }
    throw TooDense(kTooDense);
  }

  const Shared& shared_;
  Probe probe_;
  uint32_t target_ = 0;
  std::optional<Pair> best_;
  uint32_t best_distance_ = 0;
  std::vector<uint32_t> candidates_;
  std::vector<uint64_t> tallies_;
  std::array<uint16_t, kTallySlots> slots_{};
};

}  // namespace

std::vector<uint32_t> match_pairs(const TermVectors& vectors, const Csr& graph,
                                  std::span<const uint32_t> linked, std::span<const uint32_t> allowed_papers,
                                  std::span<const uint32_t> avoided, const MatchSettings& settings) {
  const auto outside = [&](uint32_t paper) { return paper >= vectors.papers(); };
  if (std::ranges::any_of(linked, outside) || std::ranges::any_of(allowed_papers, outside)) {
    throw Error("a pair names a paper outside the corpus");
  }
  std::vector<uint32_t> matched(linked.size());
  std::vector<uint64_t> waiting(linked.size() / 2);
  if (waiting.empty()) return matched;
  if (allowed_papers.empty()) throw Error("no paper is left to match with; relax the filters");
  std::iota(waiting.begin(), waiting.end(), 0);

  std::unordered_set<uint64_t> taken(waiting.size() + avoided.size() / 2);
  for (size_t at = 0; at + 1 < avoided.size(); at += 2)
    taken.insert(unordered_key({avoided[at], avoided[at + 1]}));
  const Postings postings(vectors, allowed_papers);
  const Shared shared{vectors, graph, postings, allowed_papers, taken, settings};
  std::vector<Search> searches(std::max(settings.threads, 1u), Search(shared));

  // All waiting pairs search at once. Where two choose the same match the earlier keeps it, and the later
  // searches again in the next round; so every round settles at least one.
  for (uint64_t round = 0; !waiting.empty(); ++round) {
    const uint64_t blocks = (waiting.size() + kBlockPairs - 1) / kBlockPairs;
    parallel_blocks(blocks, settings.threads, [&](uint64_t block, unsigned worker) {
      for (size_t at = block * kBlockPairs; at < std::min(waiting.size(), (block + 1) * kBlockPairs); ++at) {
        const uint64_t pair = waiting[at];
        const Rng rng(settings.seed, kMatchStream + round, pair);
        const Pair match = searches[worker].match({linked[2 * pair], linked[2 * pair + 1]}, rng);
        std::ranges::copy(match, matched.begin() + 2 * pair);
      }
    });
    std::vector<uint64_t> beaten;
    for (const uint64_t pair : waiting) {
      if (!taken.insert(unordered_key({matched[2 * pair], matched[2 * pair + 1]})).second)
        beaten.push_back(pair);
    }
    waiting = std::move(beaten);
  }
  return matched;
}

}  // namespace cite
