#include "group_packer.hpp"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "error.hpp"
#include "rng.hpp"
#include "shuffle.hpp"

namespace cite {
namespace {

constexpr uint64_t kPackingStream = 0x67726f7570;
constexpr int kTries = 16;

struct Group {
  uint32_t begin, end;  // in the members
  int32_t shared;
  int64_t tokens;
};

class Packer {
 public:
  Packer(std::span<const int32_t> lengths, std::span<const uint32_t> order, int32_t row_tokens, Rng rng)
      : lengths_(lengths), members_(order.begin(), order.end()), row_tokens_(row_tokens), rng_(rng) {}

  void add(uint32_t begin, uint32_t end, int32_t shared) {
    Group group{begin, end, shared, shared};
    for (uint32_t at = begin; at < end; ++at) group.tokens += own(group, at);
    shared_tokens_ += shared;
    stock(group);
  }

  GroupedRows run() && {
    // A split costs a beginning, so a gap of half of one is left as it is.
    slack_ = shared_tokens_ / (2 * std::max<int64_t>(groups_.size(), 1));
    std::vector<std::vector<Group>> rows;
    while (!waiting_.empty()) rows.push_back(fill_row());
    shuffle(std::span(rows), rng_);
    GroupedRows packed{{{}, {0}}, {}};
    packed.rows.order.reserve(members_.size());
    packed.borrowed.reserve(members_.size());
    for (auto& row : rows) {
      shuffle(std::span(row), rng_);
      for (const Group group : row) {
        const auto members = std::span(members_).subspan(group.begin, group.end - group.begin);
        shuffle(members, rng_);
        packed.rows.order.insert(packed.rows.order.end(), members.begin(), members.end());
        packed.borrowed.push_back(0);
        packed.borrowed.insert(packed.borrowed.end(), members.size() - 1, group.shared);
      }
      packed.rows.bounds.push_back(static_cast<int64_t>(packed.rows.order.size()));
    }
    return packed;
  }

 private:
  std::vector<Group> fill_row() {
    std::vector<Group> row;
    for (int64_t room = row_tokens_; !waiting_.empty() && (room > slack_ || row.empty());) {
      const std::optional<Group> group = next(room, row.empty());
      if (!group) break;
      row.push_back(*group);
      room -= group->tokens;
    }
    return row;
  }

  // In order of preference: a group that closes the row, one that leaves room for another that does, any
  // group that leaves much room, and the part of a group that wastes least.
  std::optional<Group> next(int64_t room, bool is_first) {
    const std::optional<uint32_t> longest = longest_within(room);
    const int64_t gap = longest ? room - groups_[*longest].tokens : room;
    if (!is_first && longest && gap <= slack_) return take(*longest);
    std::optional<uint32_t> roomy, donor;
    int64_t least_waste = gap;
    for (int tries = 0; tries < kTries; ++tries) {
      const uint32_t number = waiting_[rng_.below(waiting_.size())];
      const Group& group = groups_[number];
      if (const int64_t rest = room - group.tokens; rest >= 0) {
        const auto other = longest_within(rest);
        if (is_first || (other && rest - groups_[*other].tokens <= slack_)) return take(number);
        if (!roomy && rest >= group.tokens) roomy = number;
      } else if (const int64_t tokens = part_within(group, room).tokens; tokens > group.shared) {
        if (is_first) return split(number, room);
        if (const int64_t waste = room - tokens + group.shared; waste < least_waste) {
          least_waste = waste;
          donor = number;
        }
      }
    }
    if (roomy) return take(*roomy);
    if (donor) return split(*donor, room);
    return longest ? std::optional(take(*longest)) : std::nullopt;
  }

  int64_t own(const Group& group, uint32_t at) const { return lengths_[members_[at]] - group.shared; }

  // Moves to the front of the group the members that fit, and gives them as a group.
  Group part_within(const Group& group, int64_t room) {
    Group part{group.begin, group.begin, group.shared, group.shared};
    for (uint32_t at = group.begin; at < group.end; ++at) {
      if (part.tokens + own(group, at) > room) continue;
      part.tokens += own(group, at);
      std::swap(members_[at], members_[part.end++]);
    }
    // Exchanges that fill more of the room.
    for (uint32_t in = part.begin; in < part.end; ++in) {
      for (uint32_t out = part.end; out < group.end; ++out) {
        const int64_t gain = own(group, out) - own(group, in);
        if (gain <= 0 || part.tokens + gain > room) continue;
        part.tokens += gain;
        std::swap(members_[in], members_[out]);
      }
    }
    return part;
  }

  Group split(uint32_t number, int64_t room) {
    const Group whole = take(number), part = part_within(whole, room);
    stock({part.end, whole.end, whole.shared, whole.tokens - part.tokens + whole.shared});
    return part;
  }

  std::optional<uint32_t> longest_within(int64_t room) const {
    const auto above = by_tokens_.upper_bound({room, std::numeric_limits<uint32_t>::max()});
    return above == by_tokens_.begin() ? std::nullopt : std::optional(std::prev(above)->second);
  }

  void stock(Group group) {
    const auto number = static_cast<uint32_t>(groups_.size());
    groups_.push_back(group);
    places_.push_back(static_cast<uint32_t>(waiting_.size()));
    waiting_.push_back(number);
    by_tokens_.emplace(group.tokens, number);
  }

  Group take(uint32_t number) {
    by_tokens_.erase({groups_[number].tokens, number});
    places_[waiting_.back()] = places_[number];
    waiting_[places_[number]] = waiting_.back();
    waiting_.pop_back();
    return groups_[number];
  }

  std::span<const int32_t> lengths_;
  std::vector<uint32_t> members_;
  int64_t row_tokens_, shared_tokens_ = 0, slack_ = 0;
  Rng rng_;
  std::vector<Group> groups_;
  std::vector<uint32_t> waiting_, places_;  // the groups that are in no row, and where each is among them
  std::set<std::pair<int64_t, uint32_t>> by_tokens_;
};

}  // namespace

GroupedRows pack_groups(std::span<const int32_t> lengths, std::span<const int32_t> beginnings,
                        std::span<const int32_t> firsts, std::span<const uint32_t> order, uint32_t partners,
                        int32_t row_tokens, uint64_t seed) {
  const uint64_t samples = lengths.size();
  if (samples > std::numeric_limits<int32_t>::max()) throw Error("too many samples for one dataset");
  if (beginnings.size() != samples || firsts.size() != samples || order.size() != samples || partners == 0 ||
      std::ranges::any_of(order, [&](uint32_t sample) { return sample >= samples; })) {
    throw Error("the samples to pack are not described alike");
  }
  for (const int32_t length : lengths) {
    if (length >= 1 && length <= row_tokens) continue;
    throw Error("a sample of " + std::to_string(length) + " tokens cannot go in a row of " +
                std::to_string(row_tokens) + "; change row_tokens");
  }
  Packer packer(lengths, order, row_tokens, Rng(seed, kPackingStream, 0));
  for (uint32_t begin = 0, end = 0; begin < samples; begin = end) {
    int32_t shared = row_tokens;
    for (; end < samples && end - begin < partners && firsts[order[end]] == firsts[order[begin]]; ++end) {
      shared = std::min(shared, std::clamp(beginnings[order[end]], 0, lengths[order[end]] - 1));
    }
    packer.add(begin, end, shared);
  }
  return std::move(packer).run();
}

}  // namespace cite
