// The samplers, the splicer, the packer and the word finder, on sound input and on random damage.
#include <algorithm>
#include <memory>
#include <numeric>
#include <set>

#include "check.hpp"
#include "edge_sampler.hpp"
#include "group_packer.hpp"
#include "non_edge_sampler.hpp"
#include "packer.hpp"
#include "partner_sampler.hpp"
#include "rng.hpp"
#include "splicer.hpp"
#include "text_index.hpp"
#include "walk_sampler.hpp"
#include "words.hpp"

namespace {

using namespace cite;

struct Graph {
  std::vector<int64_t> offsets{0};
  std::vector<uint32_t> targets, nodes;
  std::unique_ptr<bool[]> flags;

  Graph(uint32_t papers, uint64_t references, Rng& rng) : flags(new bool[papers]) {
    for (uint32_t paper = 0; paper < papers; ++paper) {
      std::set<uint32_t> cited;
      for (uint64_t n = rng.below(2 * references + 1); n > 0; --n) cited.insert(rng.below(papers));
      cited.erase(paper);
      targets.insert(targets.end(), cited.begin(), cited.end());
      offsets.push_back(targets.size());
      flags[paper] = rng.below(8) > 0;
      if (flags[paper]) nodes.push_back(paper);
    }
  }
  Csr csr() const { return {offsets, targets}; }
  std::span<const bool> allowed() const { return {flags.get(), offsets.size() - 1}; }
};

void samplers_agree_across_threads() {
  Rng rng(1, 0, 0);
  const Graph graph(20'000, 15, rng);  // several blocks of edges
  const Csr csr = graph.csr();
  for (const double damping : {0.0, 1.0}) {
    const auto edges = sample_edges(csr, graph.allowed(), 9000, damping, 7, 4);
    CHECK(edges.size() == 9000 && edges == sample_edges(csr, graph.allowed(), 9000, damping, 7, 1));
    for (const auto [citing, cited] : edges) {
      CHECK(csr.cites(citing, cited) && graph.flags[citing] && graph.flags[cited]);
    }
  }
  const auto& nodes = graph.nodes;
  const auto places = sample_non_edges(csr, nodes, nodes, 20'000, 7, 4);
  CHECK(places.size() == 40'000 && places == sample_non_edges(csr, nodes, nodes, 20'000, 7, 1));
  for (uint64_t i = 0; i < places.size(); i += 2) CHECK(!csr.linked(nodes[places[i]], nodes[places[i + 1]]));
}

void every_pair_is_linked_or_not() {
  Rng rng(2, 0, 0);
  for (uint32_t papers = 0; papers < 24; ++papers) {
    const Graph graph(papers, rng.below(40), rng);
    const auto edges = sample_edges(graph.csr(), graph.allowed(), 1000, papers % 3, 0, 2);
    const auto others = sample_non_edges(graph.csr(), graph.nodes, graph.nodes, 1000, 0, 2);
    CHECK(2 * edges.size() + others.size() == graph.nodes.size() * (graph.nodes.size() - 1));
  }
}

// Damage may go unnoticed here, where no checksum is read; the sanitizers judge what it leads to.
void damaged_graphs_stay_in_bounds() {
  Rng rng(3, 0, 0);
  int refusals = 0;
  for (int round = 0; round < 200; ++round) {
    Graph graph(30, 6, rng);
    if (round % 2)
      graph.offsets[rng.below(graph.offsets.size())] ^= uint64_t{1} << rng.below(64);
    else
      graph.targets[rng.below(graph.targets.size())] ^= uint32_t{1} << rng.below(32);
    refusals += refused([&] { sample_edges(graph.csr(), graph.allowed(), rng.below(200), round % 3, 0, 1); });
    refusals += refused([&] { sample_non_edges(graph.csr(), graph.nodes, graph.nodes, 20, 0, 1); });
  }
  CHECK(refusals > 100);
}

void splicing_equals_copying() {
  Rng rng(4, 0, 0);
  std::vector<uint16_t> pools[2] = {std::vector<uint16_t>(500), std::vector<uint16_t>(90)};
  for (auto& pool : pools) std::ranges::generate(pool, [&] { return rng.next(); });
  std::vector<int64_t> addresses;
  std::vector<int32_t> lengths;
  std::vector<uint16_t> expected;
  std::vector<uint32_t> samples(1500);
  std::iota(samples.begin(), samples.end(), 0);
  for (uint64_t piece = 0; piece < 3 * samples.size(); ++piece) {
    const uint64_t pool = rng.below(2), begin = rng.below(pools[pool].size() + 1);
    addresses.push_back(pool << kPoolShift | begin);
    lengths.push_back(rng.below(pools[pool].size() - begin + 1));
    expected.insert(expected.end(), pools[pool].begin() + begin,
                    pools[pool].begin() + begin + lengths.back());
  }
  const Splicer splicer({std::as_bytes(std::span(pools[0])), std::as_bytes(std::span(pools[1]))}, 2,
                        addresses, lengths, 3);
  std::vector<uint16_t> found(expected.size());
  const auto output = std::as_writable_bytes(std::span(found));
  CHECK(splicer.splice(samples, output, 4) == output.size() && found == expected);

  CHECK(refused([&] { splicer.splice(samples, output.subspan(1), 4); }));
  CHECK(refused([&] { splicer.splice(std::vector<uint32_t>{1500}, output, 1); }));
  const std::pair<int64_t, int32_t> outside[] = {{500, 1}, {-1, 1}, {0, -1}, {int64_t{2} << kPoolShift, 1}};
  for (const auto& [address, length] : outside) {
    addresses[0] = address;
    lengths[0] = length;
    CHECK(refused([&] { splicer.splice(std::span(samples).first(600), output, 2); }));
  }
}

void packing_places_every_sample_once() {
  Rng rng(5, 0, 0);
  for (int round = 0; round < 200; ++round) {
    const int32_t row_tokens = 1 + rng.below(300), longest = 1 + rng.below(row_tokens);
    std::vector<int32_t> lengths(rng.below(200));
    for (auto& length : lengths) length = 1 + rng.below(longest);
    Rows rows = pack_rows(lengths, row_tokens, round);
    CHECK(rows.bounds.back() == std::ssize(lengths));
    for (uint64_t row = 0; row + 1 < rows.bounds.size(); ++row) {
      int32_t tokens = 0;
      for (auto at = rows.bounds[row]; at < rows.bounds[row + 1]; ++at) tokens += lengths[rows.order[at]];
      CHECK(tokens > 0 && tokens <= row_tokens);
    }
    CHECK(std::set(rows.order.begin(), rows.order.end()).size() == lengths.size());
  }
  for (const int32_t length : {0, -1, 9}) CHECK(refused([&] { pack_rows(std::vector{length}, 8, 0); }));
}

void words_of_arbitrary_bytes() {
  Rng rng(6, 0, 0);
  const uint8_t alphabet[] = {' ', ' ', 'a', '.', '\n', 0x80, 0xe8};
  for (int round = 0; round < 2000; ++round) {
    std::vector<uint8_t> text(rng.below(12));
    for (auto& byte : text) byte = alphabet[rng.below(std::size(alphabet))];
    const std::vector<int64_t> bounds{0, std::ssize(text)}, limit{static_cast<int64_t>(rng.below(16)) - 2};
    for (const int64_t seam : outer_seams(bounds, text)) CHECK(seam == -1 || text.at(seam) == ' ');
    const int64_t kept = cut_sizes(bounds, text, limit)[0];
    CHECK(kept <= std::ssize(text) && (kept > 0 || text.empty()));
    CHECK(kept == std::ssize(text) || text[kept] != 0x80);
    CHECK(refused([&] { outer_seams(std::vector<int64_t>{0, std::ssize(text) + 1}, text); }));
  }
}

void chains_agree_across_threads() {
  Rng rng(8, 0, 0);
  const Graph made(3000, 2, rng);
  const Csr graph(made.offsets, made.targets);
  const std::span<const bool> allowed(made.flags.get(), graph.papers());
  std::vector<uint32_t> pairs;
  for (const Edge edge : sample_edges(graph, allowed, 5000, 0, 1, 1)) {
    pairs.insert(pairs.end(), {edge.citing, edge.cited});
  }
  const auto walks = extend_walks(graph, allowed, pairs, 5, 2, 1);
  const auto strays = extend_unlinked(graph, made.nodes, pairs, 5, 2, 1);
  CHECK(!walks.empty() && walks == extend_walks(graph, allowed, pairs, 5, 2, 4));
  CHECK(!strays.empty() && strays == extend_unlinked(graph, made.nodes, pairs, 5, 2, 4));
  for (uint64_t at = 0; at < walks.size(); ++at) CHECK(at % 5 == 0 || graph.cites(walks[at - 1], walks[at]));
}

void indexed_texts_stay_in_bounds() {
  Rng rng(9, 0, 0);
  const std::string file = "head....first....second.tail";
  const auto sound = index_texts(file, 2, std::vector<int32_t>{0, 5, 11}, "firstsecond");
  std::string out(11, ' ');
  CHECK(copy_texts(file, sound, out) && out == "firstsecond");
  CHECK(refused([&] { index_texts(file, 20, std::vector<int32_t>{0, 5}, "first"); }));
  for (int round = 0; round < 2000; ++round) {
    auto entries = sound;
    entries[rng.below(2)].start ^= uint64_t{1} << rng.below(64);
    entries[rng.below(2)].size ^= rng.below(2) << rng.below(32);
    CHECK(!copy_texts(file, entries, out));
  }
}

void partners_agree_across_threads() {
  Rng rng(9, 0, 0);
  const Graph graph(20'000, 15, rng);
  const Csr csr = graph.csr();
  const auto links = sample_stars(csr, graph.allowed(), 9001, 4, 7, 4);
  CHECK(links.size() == 9001 && links == sample_stars(csr, graph.allowed(), 9001, 4, 7, 1));
  std::vector<uint32_t> firsts;
  for (const auto [first, second, first_cites] : links) {
    CHECK(first_cites ? csr.cites(first, second) : csr.cites(second, first));
    CHECK(graph.flags[first] && graph.flags[second]);
    firsts.push_back(first);
  }
  const auto strangers = sample_strangers(csr, firsts, graph.nodes, 7);
  CHECK(strangers.size() == 2 * firsts.size());
  for (size_t at = 0; at < firsts.size(); ++at) {
    CHECK(strangers[2 * at] == firsts[at] && !csr.linked(firsts[at], strangers[2 * at + 1]));
  }
}

void groups_fit_their_rows() {
  Rng rng(10, 0, 0);
  for (int round = 0; round < 200; ++round) {
    std::vector<int32_t> lengths(rng.below(200)), beginnings, firsts;
    std::vector<uint32_t> order(lengths.size());
    std::iota(order.begin(), order.end(), 0);
    for (int32_t& length : lengths) {
      length = 1 + rng.below(60);
      beginnings.push_back(rng.below(70));
      firsts.push_back(firsts.size() / (1 + round % 13));
    }
    const auto [rows, borrowed] = pack_groups(lengths, beginnings, firsts, order, 8, 60 + round, round);
    CHECK(std::ranges::is_permutation(rows.order, order));
    for (size_t row = 0; row + 1 < rows.bounds.size(); ++row) {
      int32_t tokens = 0;
      for (int64_t at = rows.bounds[row]; at < rows.bounds[row + 1]; ++at) {
        tokens += lengths[rows.order[at]] - borrowed[at];
      }
      CHECK(tokens > 0 && tokens <= 60 + round && borrowed[rows.bounds[row]] == 0);
    }
  }
}

void common_starts_are_skipped() {
  const std::string tokens = "abcdabcx";
  const std::vector<std::span<const std::byte>> pools{std::as_bytes(std::span(tokens))};
  const std::vector<int64_t> addresses{0, 2, 4, 5};
  const std::vector<int32_t> lengths{2, 2, 1, 3}, others{0, 0};
  const Splicer splicer(pools, 1, addresses, lengths, 2);
  CHECK(splicer.common_starts(splicer, others) == std::vector<int32_t>{4, 3});
  const std::vector<uint32_t> samples{0, 1};
  std::string out(5, ' ');
  const auto bytes = std::as_writable_bytes(std::span(out));
  CHECK(splicer.splice(samples, bytes, 1, std::vector<int32_t>{0, 3}) == 5 && out == "abcdx");
  CHECK(refused([&] { splicer.splice(samples, bytes, 1, std::vector<int32_t>{0, 5}); }));
  CHECK(refused([&] { splicer.common_starts(splicer, std::vector<int32_t>{0, 2}); }));
}

}  // namespace

int main() {
  partners_agree_across_threads();
  groups_fit_their_rows();
  common_starts_are_skipped();
  chains_agree_across_threads();
  indexed_texts_stay_in_bounds();
  samplers_agree_across_threads();
  every_pair_is_linked_or_not();
  damaged_graphs_stay_in_bounds();
  splicing_equals_copying();
  packing_places_every_sample_once();
  words_of_arbitrary_bytes();
}
