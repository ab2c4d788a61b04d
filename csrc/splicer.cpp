#include "splicer.hpp"

#include <algorithm>
#include <utility>

#include "error.hpp"
#include "parallel.hpp"

namespace cite {
namespace {

constexpr uint64_t kSamplesPerBlock = 256;
constexpr uint64_t kSamplesAhead = 4;

[[noreturn]] void out_of_bounds() {
  throw Error("a sample points outside its tokens; delete the token cache");
}

}  // namespace

Splicer::Splicer(std::vector<std::span<const std::byte>> pools, uint64_t token_bytes,
                 std::span<const int64_t> addresses, std::span<const int32_t> lengths,
                 uint64_t pieces_per_sample)
    : pools_(std::move(pools)),
      token_bytes_(token_bytes),
      addresses_(addresses),
      lengths_(lengths),
      pieces_per_sample_(pieces_per_sample) {
  if (addresses.size() != lengths.size() || pieces_per_sample == 0) out_of_bounds();
}

std::span<const std::byte> Splicer::piece(uint64_t index) const {
  if (lengths_[index] == 0) return {};
  const auto address = static_cast<uint64_t>(addresses_[index]);
  const uint64_t pool = address >> kPoolShift;
  const uint64_t begin = (address & ((uint64_t{1} << kPoolShift) - 1)) * token_bytes_;
  const uint64_t size = static_cast<uint32_t>(lengths_[index]) * token_bytes_;
  if (pool >= pools_.size() || begin + size > pools_[pool].size()) out_of_bounds();
  return pools_[pool].subspan(begin, size);
}

void Splicer::copy(std::span<const uint32_t> samples, std::span<const int32_t> skipped,
                   std::byte* output) const {
  for (uint64_t i = 0; i < samples.size(); ++i) {
    // Pieces lie anywhere in gigabytes of cache, so waiting for memory is most of the work.
    const uint64_t ahead = samples[std::min(i + kSamplesAhead, samples.size() - 1)];
    uint64_t skip = skipped.empty() ? 0 : skipped[i] * token_bytes_;
    for (uint64_t p = 0; p < pieces_per_sample_; ++p) {
      const auto coming = piece(ahead * pieces_per_sample_ + p);
      for (uint64_t line = 0; line < coming.size(); line += 64) __builtin_prefetch(&coming[line]);
      const auto whole = piece(samples[i] * pieces_per_sample_ + p);
      const uint64_t left_out = std::min<uint64_t>(skip, whole.size());
      output = std::ranges::copy(whole.subspan(left_out), output).out;
      skip -= left_out;
    }
  }
}

uint64_t Splicer::splice(std::span<const uint32_t> samples, std::span<std::byte> output, unsigned threads,
                         std::span<const int32_t> skipped) const {
  if (!skipped.empty() && skipped.size() != samples.size()) out_of_bounds();
  std::vector<uint64_t> block_starts;
  uint64_t bytes = 0;
  for (uint64_t i = 0; i < samples.size(); ++i) {
    if (i % kSamplesPerBlock == 0) block_starts.push_back(bytes);
    const uint64_t first = samples[i] * pieces_per_sample_;
    if (first + pieces_per_sample_ > lengths_.size()) out_of_bounds();
    __builtin_prefetch(&addresses_[first]);
    uint64_t tokens = 0;
    for (const int32_t length : lengths_.subspan(first, pieces_per_sample_)) {
      tokens += static_cast<uint32_t>(length);
    }
    const uint64_t skip = skipped.empty() ? 0 : skipped[i];
    if (skip > tokens) out_of_bounds();
    bytes += (tokens - skip) * token_bytes_;
  }
  if (bytes > output.size()) out_of_bounds();
  parallel_blocks(block_starts.size(), threads, [&](uint64_t block, unsigned) {
    const uint64_t begin = block * kSamplesPerBlock,
                   size = std::min(samples.size() - begin, kSamplesPerBlock);
    copy(samples.subspan(begin, size), skipped.empty() ? skipped : skipped.subspan(begin, size),
         output.data() + block_starts[block]);
  });
  return bytes;
}

std::vector<int32_t> Splicer::common_starts(const Splicer& other, std::span<const int32_t> others) const {
  if (others.size() * pieces_per_sample_ != lengths_.size()) out_of_bounds();
  std::vector<int32_t> common(others.size());
  for (uint64_t sample = 0; sample < others.size(); ++sample) {
    uint64_t next = sample * pieces_per_sample_, bytes = 0;
    uint64_t other_next = static_cast<uint32_t>(others[sample]) * other.pieces_per_sample_;
    const uint64_t end = next + pieces_per_sample_, other_end = other_next + other.pieces_per_sample_;
    if (other_end > other.lengths_.size()) out_of_bounds();
    std::span<const std::byte> left, right;
    while (true) {
      while (left.empty() && next < end) left = piece(next++);
      while (right.empty() && other_next < other_end) right = other.piece(other_next++);
      const uint64_t size = std::min(left.size(), right.size());
      // Mostly both are the same run of the token cache, which then need not be read.
      const uint64_t same =
          left.data() == right.data() ? size : std::ranges::mismatch(left, right).in1 - left.begin();
      bytes += same;
      if (same < size || size == 0) break;
      left = left.subspan(size);
      right = right.subspan(size);
    }
    common[sample] = static_cast<int32_t>(bytes / token_bytes_);
  }
  return common;
}

}  // namespace cite
