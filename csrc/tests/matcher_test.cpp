#include "matcher.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <string>

#include "check.hpp"
#include "nearest.hpp"
#include "rng.hpp"

namespace {

using namespace cite;

struct Column {
  std::vector<int64_t> bounds{0};
  std::vector<uint8_t> bytes;
  void push(const std::string& text) {
    bytes.insert(bytes.end(), text.begin(), text.end());
    bounds.push_back(bytes.size());
  }
  Strings view() const { return {bounds, bytes}; }
};

constexpr uint32_t kPapers = 1200;

// Papers in four topics, and now and then one of arbitrary bytes or none.
std::pair<Column, Column> random_papers() {
  Rng rng(1, 0, 0);
  Column texts, headings;
  for (uint32_t paper = 0; paper < kPapers; ++paper) {
    std::string text;
    for (uint64_t word = rng.below(60); word; --word) {
      text += paper % 50 ? "w" + std::to_string(paper % 4 * 100 + rng.below(40)) + " "
                         : std::string(1, static_cast<char>(rng.below(256)));
    }
    texts.push(text);
    headings.push(paper % 3 ? "Humans\nTopic " + std::to_string(paper % 4) : "");
  }
  return {texts, headings};
}

TermVectors random_vectors(unsigned threads) {
  const auto [texts, headings] = random_papers();
  TermVectors vectors(kPapers, 24, 0.5);
  vectors.count(texts.view(), headings.view(), threads);
  vectors.add(0, texts.view(), headings.view(), threads);
  CHECK(refused([&] { vectors.add(1, texts.view(), headings.view(), threads); }));
  return vectors;
}

// Every paper is a query too, and each shortlist is that of comparing all pairs.
void check_nearest(const TermVectors& vectors, uint32_t count, unsigned threads) {
  const auto [texts, headings] = random_papers();
  std::vector<int16_t> years;
  for (uint32_t paper = 0; paper < kPapers; ++paper) years.push_back(paper % 7);
  Nearest nearest(vectors, years, count, threads);
  nearest.offer(0, texts.view(), headings.view(), years);
  Probe probe;
  for (uint32_t query = 0; query < kPapers; query += 5) {
    probe.load(vectors[query]);
    std::vector<std::pair<int64_t, uint32_t>> all;
    for (uint32_t paper = 0; paper < kPapers; ++paper) {
      const int64_t similarity = probe.similarity(vectors[paper]);
      if (similarity && years[paper] <= years[query]) all.emplace_back(-similarity, paper);
    }
    std::ranges::sort(all);
    all.resize(std::min<size_t>(all.size(), count));
    CHECK(std::ranges::equal(nearest.of(query).papers, all, {}, {}, [](auto each) { return each.second; }));
  }
  CHECK(refused([&] { nearest.offer(0, texts.view(), headings.view(), {}); }));
}

}  // namespace

int main() {
  std::vector<int64_t> offsets{0};
  std::vector<uint32_t> targets, linked, allowed(kPapers);
  std::iota(allowed.begin(), allowed.end(), 0);
  for (uint32_t paper = 0; paper < kPapers; ++paper) {
    if (paper >= 4) {
      targets.push_back(paper - 4);
      linked.insert(linked.end(), {paper, paper - 4});
    }
    offsets.push_back(targets.size());
  }
  const Csr graph(offsets, targets);
  const auto vectors = random_vectors(3);
  const auto matched = match_pairs(vectors, graph, linked, allowed, {}, {.threads = 3});
  CHECK(matched == match_pairs(random_vectors(1), graph, linked, allowed, {}, {.threads = 1}));

  check_nearest(vectors, 1, 1);
  check_nearest(vectors, 30, 3);

  std::set<std::pair<uint32_t, uint32_t>> seen;
  for (size_t at = 0; at < matched.size(); at += 2) {
    const auto [low, high] = std::minmax(matched[at], matched[at + 1]);
    CHECK(high != low && high != low + 4 && seen.emplace(low, high).second);
  }
  const auto mean = [&](const std::vector<uint32_t>& pairs) {
    const auto cosines = similarities(vectors, pairs, 3);
    return std::accumulate(cosines.begin(), cosines.end(), 0.0) / cosines.size();
  };
  CHECK(std::abs(mean(matched) / mean(linked) - 1) < 0.05);

  const auto second_replaced = match_pairs(vectors, graph, linked, allowed, {}, {.keep_first = true});
  for (size_t at = 0; at < linked.size(); at += 2) CHECK(second_replaced[at] == linked[at]);

  const std::vector<uint32_t> only_pair{4, 0}, its_papers{0, 4}, outside{0, kPapers};
  CHECK(refused([&] { match_pairs(vectors, graph, only_pair, its_papers, {}, {}); }));
  CHECK(refused([&] { match_pairs(vectors, graph, outside, allowed, {}, {}); }));
  CHECK(refused([&] { Strings(std::vector<int64_t>{0, 5}, std::vector<uint8_t>(4)); }));
}
