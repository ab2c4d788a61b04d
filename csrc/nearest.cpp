#include "nearest.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "error.hpp"

namespace cite {

Nearest::Nearest(const TermVectors& queries, std::span<const int16_t> last_years, uint32_t count,
                 unsigned threads)
    : queries_(queries),
      last_years_(last_years.begin(), last_years.end()),
      count_(count),
      starts_(kTerms + 2),
      floors_(queries.papers()),
      heaps_(queries.papers()),
      sums_(std::max(threads, 1u), std::vector<uint32_t>(queries.papers())) {
  if (last_years.size() != queries.papers()) throw Error("queries and years differ in number");
  if (!count) throw Error("a shortlist needs room for a paper");
  std::ranges::for_each(floors_, [](auto& floor) { floor = 1; });
  const auto for_each_posting = [&](auto visit) {
    for (uint32_t query = 0; query < queries.papers(); ++query) {
      for (const uint32_t entry : queries[query]) {
        if (entry) visit(term_of(entry), Posting{query, weight_of(entry)});
      }
    }
  };
  // Counted two places on, as in Postings.
  for_each_posting([&](uint32_t term, Posting) { ++starts_[term + 2]; });
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  postings_.resize(starts_.back());
  for_each_posting([&](uint32_t term, Posting posting) { postings_[starts_[term + 1]++] = posting; });
}

void Nearest::offer(uint32_t first_paper, const Strings& texts, const Strings& headings,
                    std::span<const int16_t> years) {
  if (years.size() != texts.size()) throw Error("texts and years differ in number");
  queries_.for_each_vector(texts, headings, sums_.size(),
                           [&](size_t row, std::span<const uint32_t> vector, unsigned worker) {
                             weigh(first_paper + row, years[row], vector, sums_[worker]);
                           });
}

void Nearest::weigh(uint32_t paper, int16_t year, std::span<const uint32_t> vector,
                    std::span<uint32_t> sums) {
  for (const uint32_t entry : vector) {
    const uint64_t start = starts_[term_of(entry)], end = starts_[term_of(entry) + 1];
    for (const Posting posting : std::span(postings_).subspan(start, end - start)) {
      sums[posting.query] += weight_of(entry) * posting.weight;
    }
  }
  const std::span floors(floors_);
  for (uint32_t query = 0; query < sums.size(); ++query) {
    const uint32_t similarity = std::exchange(sums[query], 0);
    if (similarity >= floors[query].load(std::memory_order_relaxed) && year <= last_years_[query]) {
      keep(query, paper, similarity);
    }
  }
}

// A kept paper is its similarity above its inverted number, so that the greater is the better.
void Nearest::keep(uint32_t query, uint32_t paper, uint32_t similarity) {
  const std::lock_guard lock(heaps_mutex_);
  auto& heap = heaps_[query];
  heap.push_back(uint64_t{similarity} << 32 | ~paper);
  std::ranges::push_heap(heap, std::greater());
  if (heap.size() > count_) {
    std::ranges::pop_heap(heap, std::greater());
    heap.pop_back();
  }
  if (heap.size() == count_) floors_[query].store(heap.front() >> 32, std::memory_order_relaxed);
}

Nearest::Found Nearest::of(uint32_t query) const {
  auto kept = heaps_.at(query);
  std::ranges::sort(kept, std::greater());
  Found found;
  for (const uint64_t each : kept) {
    found.papers.push_back(~static_cast<uint32_t>(each));
    found.cosines.push_back(cosine_of(each >> 32));
  }
  return found;
}

}  // namespace cite
