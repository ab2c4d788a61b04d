// Packs pairs into rows so that those with one first paper read it once.
//
// A group is up to `partners` such pairs in one row. Its lead is stored whole, and the others borrow the
// lead's beginning. A group can be most of a row, so whole ones would leave rows far from full. A row's last
// gap is therefore filled with part of a group, whose first paper is then read once more.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "packer.hpp"

namespace cite {

struct GroupedRows {
  Rows rows;
  std::vector<int32_t> borrowed;  // for each place in rows.order; 0 for a lead
};

// For each sample: its tokens, how many of the first are its first paper's beginning, and that paper.
// `order` lists the samples once each, and neighbours in it that have one first paper share a group.
// Rows are shuffled, and so are the groups of a row and the members of a group.
GroupedRows pack_groups(std::span<const int32_t> lengths, std::span<const int32_t> beginnings,
                        std::span<const int32_t> firsts, std::span<const uint32_t> order, uint32_t partners,
                        int32_t row_tokens, uint64_t seed);

}  // namespace cite
