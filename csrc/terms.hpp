// Papers as TF-IDF vectors over their words and MeSH headings, cut to a fixed number of terms.
//
// A term is a 22-bit hash, so no vocabulary is kept. An entry is one 32-bit word, weight above term, so
// entries sort by weight, and a vector is a few whole cache lines. Weights are integers, which makes
// similarities exact and the same everywhere.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace cite {

inline constexpr unsigned kTermBits = 22;
inline constexpr uint32_t kTerms = 1u << kTermBits;
inline constexpr uint32_t kUnitWeight = (1u << (32 - kTermBits)) - 1;
inline constexpr uint32_t kUnitSimilarity = kUnitWeight * kUnitWeight;
// A paper is found through its heaviest terms, which stand first in its vector, in falling order.
inline constexpr unsigned kKeyTerms = 16;
inline constexpr unsigned kMostTerms = 256;

constexpr uint32_t term_of(uint32_t entry) { return entry & (kTerms - 1); }
constexpr uint32_t weight_of(uint32_t entry) { return entry >> kTermBits; }
// Rounded weights can make a vector a little longer than one.
constexpr float cosine_of(uint32_t similarity) {
  return std::min(1.0f, static_cast<float>(similarity) / kUnitSimilarity);
}

// An Arrow string column: row i is bytes[bounds[i], bounds[i + 1]).
class Strings {
 public:
  Strings(std::span<const int64_t> bounds, std::span<const uint8_t> bytes);
  size_t size() const { return bounds_.size() - 1; }
  std::span<const uint8_t> operator[](size_t row) const {
    return bytes_.subspan(bounds_[row], bounds_[row + 1] - bounds_[row]);
  }

 private:
  std::span<const int64_t> bounds_;
  std::span<const uint8_t> bytes_;
};

// Use: count() a sample of the papers, then add() them all. `headings` holds one MeSH heading a line.
class TermVectors {
 public:
  TermVectors(uint32_t papers, unsigned terms_per_paper, double heading_weight);

  void count(const Strings& texts, const Strings& headings, unsigned threads);
  void add(uint32_t first_paper, const Strings& texts, const Strings& headings, unsigned threads);

  // Weighs other texts as add() has weighed its own, and keeps none. A vector lasts for its visit only.
  using Visit = std::function<void(size_t row, std::span<const uint32_t> vector, unsigned worker)>;
  void for_each_vector(const Strings& texts, const Strings& headings, unsigned threads,
                       const Visit& visit) const;

  uint32_t papers() const { return papers_; }
  // Unused entries, at the end, are zero.
  std::span<const uint32_t> operator[](uint32_t paper) const {
    return {entries_.data() + uint64_t{paper} * width_, width_};
  }
  void prefetch(uint32_t paper) const {
    for (unsigned entry = 0; entry < width_; entry += 16) __builtin_prefetch(&(*this)[paper][entry]);
  }

 private:
  uint32_t papers_;
  unsigned width_;
  float heading_weight_;
  uint64_t counted_papers_ = 0;
  std::vector<uint32_t> papers_with_term_;
  std::vector<float> rarity_;
  std::vector<uint32_t> entries_;
};

// One paper's vector, spread out so that comparing it with another costs one look-up a term.
class Probe {
 public:
  Probe() : weights_(kTerms) {}
  void load(std::span<const uint32_t> vector);
  // The cosine, in units of 1 / kUnitSimilarity.
  uint32_t similarity(std::span<const uint32_t> other) const;

 private:
  static constexpr uint32_t kFilterSize = 1u << 14;
  std::span<const uint32_t> loaded_;
  std::array<uint8_t, kFilterSize> filter_{};  // stays in the first cache, unlike the weights
  std::vector<uint16_t> weights_;
};

// The cosine of each pair (pairs[2i], pairs[2i + 1]).
std::vector<float> similarities(const TermVectors& vectors, std::span<const uint32_t> pairs,
                                unsigned threads);

}  // namespace cite
