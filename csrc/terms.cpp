#include "terms.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <functional>

#include "error.hpp"
#include "parallel.hpp"
#include "rng.hpp"

namespace cite {
namespace {

constexpr size_t kBlockPapers = 512;
// Headings and words hash into separate halves of the terms, so a term's number tells which it is.
constexpr uint32_t kHeadingBit = kTerms >> 1;

// Zero for a byte between words; otherwise the byte in lower case. Bytes outside ASCII belong to words.
constexpr auto kWordBytes = [] {
  std::array<uint8_t, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    const bool upper = byte >= 'A' && byte <= 'Z';
    const bool kept = (byte >= 'a' && byte <= 'z') || (byte >= '0' && byte <= '9') || byte >= 0x80;
    table[byte] = upper ? byte + ('a' - 'A') : kept ? byte : 0;
  }
  return table;
}();

constexpr uint64_t absorb(uint64_t hash, uint8_t byte) { return hash * 257 + byte; }

// The distinct terms of one paper, with their counts.
class Bag {
 public:
  struct Item {
    uint32_t term;
    uint32_t count;
  };

  std::span<const Item> read(std::span<const uint8_t> text, std::span<const uint8_t> headings) {
    hashes_.resize(std::max(hashes_.size(), text.size() + headings.size() + 2));
    const size_t words = split(text, 0, [](uint8_t byte) { return kWordBytes[byte]; });
    const size_t all = split(headings, words, [](uint8_t byte) { return byte == '\n' ? 0 : byte; });

    slots_.assign(std::bit_ceil(4 * all + 1), 0);
    items_.clear();
    for (size_t index = 0; index < all; ++index) {
      const uint32_t term = (mix(hashes_[index]) & (kHeadingBit - 1)) | (index < words ? 0 : kHeadingBit);
      size_t slot = term & (slots_.size() - 1);
      while (slots_[slot] && items_[slots_[slot] - 1].term != term) slot = (slot + 1) & (slots_.size() - 1);
      if (!slots_[slot]) {
        items_.push_back({term, 0});
        slots_[slot] = items_.size();
      }
      ++items_[slots_[slot] - 1].count;
    }
    return items_;
  }

 private:
  // Appends the hash of each run of two or more bytes. There is no branch on the text, since word ends
  // cannot be predicted.
  template <class Fold>
  size_t split(std::span<const uint8_t> bytes, size_t found, Fold fold) {
    uint64_t* hashes = hashes_.data();
    uint64_t hash = 0;
    for (const uint8_t raw : bytes) {
      const uint8_t byte = fold(raw);
      hashes[found] = hash;
      found += (byte == 0) & (hash > 255);
      hash = absorb(hash, byte) & -static_cast<uint64_t>(byte != 0);
    }
    hashes[found] = hash;
    return found + (hash > 255);
  }

  std::vector<uint64_t> hashes_;
  std::vector<uint32_t> slots_;
  std::vector<Item> items_;
};

template <class Visit>
void for_each_bag(const Strings& texts, const Strings& headings, unsigned threads, Visit visit) {
  if (texts.size() != headings.size()) throw Error("texts and headings differ in number");
  parallel_blocks((texts.size() + kBlockPapers - 1) / kBlockPapers, threads,
                  [&](uint64_t block, unsigned worker) {
                    Bag bag;
                    const size_t end = std::min(texts.size(), (block + 1) * kBlockPapers);
                    for (size_t row = block * kBlockPapers; row < end; ++row) {
                      visit(row, bag.read(texts[row], headings[row]), worker);
                    }
                  });
}

float damped(uint32_t count) {
  static const auto small = [] {
    std::array<float, 64> table{};
    for (size_t n = 1; n < table.size(); ++n) table[n] = static_cast<float>(1 + std::log(n));
    return table;
  }();
  return count < small.size() ? small[count] : static_cast<float>(1 + std::log(count));
}

}  // namespace

Strings::Strings(std::span<const int64_t> bounds, std::span<const uint8_t> bytes)
    : bounds_(bounds), bytes_(bytes) {
  if (bounds.empty() || bounds.front() < 0 || !std::ranges::is_sorted(bounds) ||
      static_cast<uint64_t>(bounds.back()) > bytes.size()) {
    throw Error("a text column of the corpus is damaged; run ingest again");
  }
}

TermVectors::TermVectors(uint32_t papers, unsigned terms_per_paper, double heading_weight)
    : papers_(papers),
      width_(terms_per_paper),
      heading_weight_(static_cast<float>(heading_weight)),
      papers_with_term_(kTerms) {
  if (width_ < kKeyTerms || width_ > kMostTerms) throw Error("terms_per_paper is out of range");
  entries_.resize(uint64_t{papers} * width_);
}

void TermVectors::count(const Strings& texts, const Strings& headings, unsigned threads) {
  counted_papers_ += texts.size();
  rarity_.clear();
  for_each_bag(texts, headings, threads, [&](size_t, std::span<const Bag::Item> bag, unsigned) {
    for (const auto& item : bag) {
      std::atomic_ref(papers_with_term_[item.term]).fetch_add(1, std::memory_order_relaxed);
    }
  });
}

void TermVectors::add(uint32_t first_paper, const Strings& texts, const Strings& headings, unsigned threads) {
  if (first_paper + texts.size() > papers_)
    throw Error("the corpus holds more papers than its manifest says");
  if (rarity_.empty()) {
    rarity_.resize(kTerms);
    const auto rarity = [&](uint32_t with) { return 1 + std::log((1.0 + counted_papers_) / (1.0 + with)); };
    const double unseen = rarity(0);
    for (uint32_t term = 0; term < kTerms; ++term) {
      const uint32_t with = papers_with_term_[term];
      rarity_[term] =
          static_cast<float>(with ? rarity(with) : unseen) * (term & kHeadingBit ? heading_weight_ : 1);
    }
  }
  for_each_vector(texts, headings, threads, [&](size_t row, std::span<const uint32_t> vector, unsigned) {
    std::ranges::copy(vector, entries_.begin() + (first_paper + row) * width_);
  });
}

void TermVectors::for_each_vector(const Strings& texts, const Strings& headings, unsigned threads,
                                  const Visit& visit) const {
  if (rarity_.empty()) throw Error("no text has been added since the last count");
  for_each_bag(texts, headings, threads, [&](size_t row, std::span<const Bag::Item> bag, unsigned worker) {
    thread_local std::vector<float> weights;
    thread_local std::vector<uint32_t> entries;
    weights.clear();
    entries.clear();
    float squares = 0;
    for (const auto& item : bag) {
      weights.push_back(damped(item.count) * rarity_[item.term]);
      squares += weights.back() * weights.back();
    }
    if (squares == 0) return;
    const float scale = kUnitWeight / std::sqrt(squares);
    for (size_t index = 0; index < bag.size(); ++index) {
      const auto weight = static_cast<uint32_t>(weights[index] * scale + 0.5f);
      if (weight) entries.push_back(weight << kTermBits | bag[index].term);
    }
    const auto begin = entries.begin();
    const auto kept = begin + std::min<size_t>(entries.size(), width_);
    const auto keys = begin + std::min<size_t>(entries.size(), kKeyTerms);
    std::nth_element(begin, kept, entries.end(), std::greater());
    std::nth_element(begin, keys, kept, std::greater());
    std::sort(begin, keys, std::greater());
    visit(row, {begin, kept}, worker);
  });
}

void Probe::load(std::span<const uint32_t> vector) {
  for (const uint32_t entry : loaded_) weights_[term_of(entry)] = filter_[entry % kFilterSize] = 0;
  loaded_ = vector;
  for (const uint32_t entry : vector) {
    if (!entry) break;
    weights_[term_of(entry)] = weight_of(entry);
    filter_[entry % kFilterSize] = 1;
  }
}

uint32_t Probe::similarity(std::span<const uint32_t> other) const {
  std::array<uint32_t, kMostTerms + 1> shared;
  size_t found = 0;
  for (const uint32_t entry : other) {
    shared[found] = entry;
    found += filter_[entry % kFilterSize];
  }
  uint32_t sum = 0;
  for (size_t index = 0; index < found; ++index) {
    sum += weight_of(shared[index]) * weights_[term_of(shared[index])];
  }
  return sum;
}

std::vector<float> similarities(const TermVectors& vectors, std::span<const uint32_t> pairs,
                                unsigned threads) {
  if (std::ranges::any_of(pairs, [&](uint32_t paper) { return paper >= vectors.papers(); })) {
    throw Error("a pair names a paper outside the corpus");
  }
  std::vector<float> cosines(pairs.size() / 2);
  std::vector<Probe> probes(std::max(threads, 1u));
  parallel_blocks((cosines.size() + kBlockPapers - 1) / kBlockPapers, threads,
                  [&](uint64_t block, unsigned worker) {
                    const size_t end = std::min(cosines.size(), (block + 1) * kBlockPapers);
                    for (size_t pair = block * kBlockPapers; pair < end; ++pair) {
                      probes[worker].load(vectors[pairs[2 * pair]]);
                      const auto similarity = probes[worker].similarity(vectors[pairs[2 * pair + 1]]);
                      cosines[pair] = cosine_of(similarity);
                    }
                  });
  return cosines;
}

}  // namespace cite
