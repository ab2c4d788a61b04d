// Joins samples from runs of tokens that lie in pools, such as the memory-mapped token cache.
//
// A piece is a run of tokens, named by an address (pool << kPoolShift | first token) and a length. Every
// sample is the same number of pieces, some of which may be empty. Tokens are bytes here, of any one width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace cite {

constexpr int kPoolShift = 40;

class Splicer {
 public:
  // Piece p of sample s is at addresses[s * pieces_per_sample + p].
  Splicer(std::vector<std::span<const std::byte>> pools, uint64_t token_bytes,
          std::span<const int64_t> addresses, std::span<const int32_t> lengths, uint64_t pieces_per_sample);

  // Writes the samples one after another, and returns how many bytes of `output` they took. `skipped` is
  // empty, or says for each how many of its first tokens are left out.
  uint64_t splice(std::span<const uint32_t> samples, std::span<std::byte> output, unsigned threads,
                  std::span<const int32_t> skipped = {}) const;

  // For each sample s, how many tokens it begins with that sample others[s] of `other` begins with too.
  std::vector<int32_t> common_starts(const Splicer& other, std::span<const int32_t> others) const;

 private:
  std::span<const std::byte> piece(uint64_t index) const;
  void copy(std::span<const uint32_t> samples, std::span<const int32_t> skipped, std::byte* output) const;

  std::vector<std::span<const std::byte>> pools_;
  uint64_t token_bytes_;
  std::span<const int64_t> addresses_;
  std::span<const int32_t> lengths_;
  uint64_t pieces_per_sample_;
};

}  // namespace cite
