// cite_megatron._native.samples: drawing pairs, splicing their samples and packing them into rows.
#include <pybind11/stl.h>

#include "arrays.hpp"
#include "edge_sampler.hpp"
#include "group_packer.hpp"
#include "non_edge_sampler.hpp"
#include "packer.hpp"
#include "partner_sampler.hpp"
#include "splicer.hpp"
#include "walk_sampler.hpp"
#include "words.hpp"

namespace cite::bindings {
namespace {

template <class T>
py::array two_columns(std::vector<T>&& values) {
  return to_numpy(std::move(values)).reshape({-1, 2});
}

py::array edges(const Array<int64_t>& offsets, const Array<uint32_t>& targets, const Array<bool>& allowed,
                uint64_t count, double damping, uint64_t seed, unsigned threads) {
  const Csr graph(view(offsets), view(targets));
  auto drawn = without_gil([&] { return sample_edges(graph, view(allowed), count, damping, seed, threads); });
  return to_numpy(std::move(drawn)).view("uint32").reshape({-1, 2});
}

py::array non_edges(const Array<int64_t>& offsets, const Array<uint32_t>& targets,
                    const Array<uint32_t>& left, const Array<uint32_t>& right, uint64_t count, uint64_t seed,
                    unsigned threads) {
  const Csr graph(view(offsets), view(targets));
  return two_columns(
      without_gil([&] { return sample_non_edges(graph, view(left), view(right), count, seed, threads); }));
}

py::array stars(const Array<int64_t>& offsets, const Array<uint32_t>& targets, const Array<bool>& allowed,
                uint64_t count, uint32_t size, uint64_t seed, unsigned threads) {
  const Csr graph(view(offsets), view(targets));
  auto drawn = without_gil([&] { return sample_stars(graph, view(allowed), count, size, seed, threads); });
  return to_numpy(std::move(drawn)).view("uint32").reshape({-1, 3});
}

py::array strangers(const Array<int64_t>& offsets, const Array<uint32_t>& targets,
                    const Array<uint32_t>& firsts, const Array<uint32_t>& papers, uint64_t seed) {
  const Csr graph(view(offsets), view(targets));
  return two_columns(without_gil([&] { return sample_strangers(graph, view(firsts), view(papers), seed); }));
}

template <class Paper, auto extend>
py::array chains(const Array<int64_t>& offsets, const Array<uint32_t>& targets, const Array<Paper>& papers,
                 const Array<uint32_t>& pairs, unsigned length, uint64_t seed, unsigned threads) {
  const Csr graph(view(offsets), view(targets));
  auto drawn = without_gil([&] { return extend(graph, view(papers), view(pairs), length, seed, threads); });
  return to_numpy(std::move(drawn)).reshape({-1, static_cast<int>(length)});
}

py::array seams(const Array<int64_t>& bounds, const Array<uint8_t>& bytes) {
  return two_columns(without_gil([&] { return outer_seams(view(bounds), view(bytes)); }));
}

py::array cuts(const Array<int64_t>& bounds, const Array<uint8_t>& bytes, const Array<int64_t>& limits) {
  return to_numpy(without_gil([&] { return cut_sizes(view(bounds), view(bytes), view(limits)); }));
}

py::array unusual(const Array<uint8_t>& bytes) {
  return to_numpy(without_gil([&] { return beyond_ascii(view(bytes)); }));
}

py::array words(const Array<int64_t>& bounds, const Array<uint8_t>& bytes, uint64_t count) {
  return to_numpy(without_gil([&] { return first_words(view(bounds), view(bytes), count); }));
}

py::tuple pack(const Array<int32_t>& lengths, int32_t row_tokens, uint64_t seed) {
  Rows rows = without_gil([&] { return pack_rows(view(lengths), row_tokens, seed); });
  return py::make_tuple(to_numpy(std::move(rows.order)), to_numpy(std::move(rows.bounds)));
}

py::tuple groups(const Array<int32_t>& lengths, const Array<int32_t>& beginnings,
                 const Array<int32_t>& firsts, const Array<uint32_t>& order, uint32_t partners,
                 int32_t row_tokens, uint64_t seed) {
  auto [rows, borrowed] = without_gil([&] {
    return pack_groups(view(lengths), view(beginnings), view(firsts), view(order), partners, row_tokens,
                       seed);
  });
  return py::make_tuple(to_numpy(std::move(rows.order)), to_numpy(std::move(rows.bounds)),
                        to_numpy(std::move(borrowed)));
}

// Keeps alive the arrays that a Splicer points into.
class OwningSplicer {
 public:
  OwningSplicer(std::vector<Array<uint8_t>> pools, uint64_t token_bytes, Array<int64_t> addresses,
                Array<int32_t> lengths)
      : pools_(std::move(pools)),
        addresses_(std::move(addresses)),
        lengths_(std::move(lengths)),
        splicer_(spans(pools_), token_bytes, view(addresses_), view(lengths_), lengths_.shape(1)) {}

  uint64_t splice(const Array<uint32_t>& samples, Array<uint8_t>& output, unsigned threads,
                  const std::optional<Array<int32_t>>& skipped) const {
    const auto bytes = std::as_writable_bytes(mutable_view(output));
    const auto skips = skipped ? view(*skipped) : std::span<const int32_t>();
    return without_gil([&] { return splicer_.splice(view(samples), bytes, threads, skips); });
  }

  py::array common_starts(const OwningSplicer& other, const Array<int32_t>& others) const {
    return to_numpy(without_gil([&] { return splicer_.common_starts(other.splicer_, view(others)); }));
  }

 private:
  static std::vector<std::span<const std::byte>> spans(const std::vector<Array<uint8_t>>& pools) {
    std::vector<std::span<const std::byte>> result;
    for (const auto& pool : pools) result.push_back(std::as_bytes(view(pool)));
    return result;
  }

  std::vector<Array<uint8_t>> pools_;
  Array<int64_t> addresses_;
  Array<int32_t> lengths_;
  Splicer splicer_;
};

}  // namespace

PYBIND11_MODULE(samples, module) {
  using namespace pybind11::literals;
  translate_errors();
  PYBIND11_NUMPY_DTYPE(Edge, citing, cited);
  PYBIND11_NUMPY_DTYPE(Link, first, second, first_cites);
  module.attr("POOL_SHIFT") = kPoolShift;
  module.def("sample_edges", &edges, "offsets"_a, "targets"_a, "allowed"_a, "count"_a, "damping"_a, "seed"_a,
             "threads"_a);
  module.def("sample_non_edges", &non_edges, "offsets"_a, "targets"_a, "left"_a, "right"_a, "count"_a,
             "seed"_a, "threads"_a);
  module.def("sample_stars", &stars, "offsets"_a, "targets"_a, "allowed"_a, "count"_a, "size"_a, "seed"_a,
             "threads"_a);
  module.def("sample_strangers", &strangers, "offsets"_a, "targets"_a, "firsts"_a, "papers"_a, "seed"_a);
  module.def("extend_walks", &chains<bool, extend_walks>);
  module.def("extend_unlinked", &chains<uint32_t, extend_unlinked>);
  module.def("outer_seams", &seams, "bounds"_a, "data"_a);
  module.def("cut_sizes", &cuts, "bounds"_a, "data"_a, "limits"_a);
  module.def("beyond_ascii", &unusual, "data"_a);
  module.def("first_words", &words, "bounds"_a, "data"_a, "words"_a);
  module.def("pack_rows", &pack, "lengths"_a, "row_tokens"_a, "seed"_a);
  module.def("pack_groups", &groups, "lengths"_a, "beginnings"_a, "firsts"_a, "order"_a, "partners"_a,
             "row_tokens"_a, "seed"_a);
  py::class_<OwningSplicer>(module, "Splicer")
      .def(py::init<std::vector<Array<uint8_t>>, uint64_t, Array<int64_t>, Array<int32_t>>(), "pools"_a,
           "token_bytes"_a, "addresses"_a, "lengths"_a)
      .def("splice", &OwningSplicer::splice, "samples"_a, "output"_a.noconvert(), "threads"_a,
           "skipped"_a = py::none())
      .def("common_starts", &OwningSplicer::common_starts, "other"_a, "others"_a);
}

}  // namespace cite::bindings
