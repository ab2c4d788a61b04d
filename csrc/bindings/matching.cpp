// cite_megatron._native.matching: term vectors, topic-matched pairs and shortlists.
#include "arrays.hpp"
#include "matcher.hpp"
#include "nearest.hpp"

using namespace cite;
using namespace cite::bindings;

namespace {

using Column = std::pair<Array<int64_t>, Array<uint8_t>>;

Strings strings(const Column& column) { return {view(column.first), view(column.second)}; }

}  // namespace

PYBIND11_MODULE(matching, module) {
  translate_errors();
  py::register_local_exception<TooDense>(module, "TooDenseError",
                                         py::module_::import("cite_megatron.errors").attr("InputError"));
  py::class_<TermVectors>(module, "TermVectors")
      .def(py::init<uint32_t, unsigned, double>(), py::call_guard<py::gil_scoped_release>())
      .def("count",
           [](TermVectors& vectors, const Column& texts, const Column& headings, unsigned threads) {
             without_gil([&] { vectors.count(strings(texts), strings(headings), threads); });
           })
      .def("add",
           [](TermVectors& vectors, uint32_t first, const Column& texts, const Column& headings,
              unsigned threads) {
             without_gil([&] { vectors.add(first, strings(texts), strings(headings), threads); });
           })
      .def("similarities",
           [](const TermVectors& vectors, const Array<uint32_t>& pairs, unsigned threads) {
             return to_numpy(without_gil([&] { return similarities(vectors, view(pairs), threads); }));
           })
      .def("match",
           [](const TermVectors& vectors, const Array<int64_t>& offsets, const Array<uint32_t>& targets,
              const Array<uint32_t>& linked, const Array<uint32_t>& allowed, const Array<uint32_t>& avoided,
              uint64_t seed, double tolerance, unsigned searches, unsigned threads, bool keep_first) {
             return to_numpy(without_gil([&] {
               return match_pairs(vectors, Csr(view(offsets), view(targets)), view(linked), view(allowed),
                                  view(avoided), {seed, tolerance, searches, threads, keep_first});
             }));
           });
  py::class_<Nearest>(module, "Nearest")
      .def(py::init([](const TermVectors& queries, const Array<int16_t>& last_years, uint32_t count,
                       unsigned threads) {
             return std::make_unique<Nearest>(queries, view(last_years), count, threads);
           }),
           py::keep_alive<1, 2>())
      .def("offer",
           [](Nearest& nearest, uint32_t first, const Column& texts, const Column& headings,
              const Array<int16_t>& years) {
             without_gil([&] { nearest.offer(first, strings(texts), strings(headings), view(years)); });
           })
      .def("of", [](const Nearest& nearest, uint32_t query) {
        auto found = nearest.of(query);
        return std::pair(to_numpy(std::move(found.papers)), to_numpy(std::move(found.cosines)));
      });
}
