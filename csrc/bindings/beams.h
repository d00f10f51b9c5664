// A BeamEngine behind NumPy arrays.
#pragma once

#include "bindings/arguments.h"
#include "bindings/exclusive.h"
#include "engine/beam_engine.h"
#include "program/reader.h"

namespace fastdt {

class BoundBeamEngine {
 public:
  BoundBeamEngine(const py::bytes& program, const simd::Kernels& kernels, Precision precision,
                  BeamLimits limits, int threads)
      : kernels(kernels.name),
        group_size(limits.group_size),
        engine_(read_token_program(view_of(program), kernels, precision), limits, threads) {}

  const std::string kernels;
  const int group_size;

  py::array_t<float> extend_prefixes(py::iterable given) {
    std::vector<Prefix> prefixes;
    for (py::handle prefix : given) {
      prefixes.push_back({field<std::int64_t>(prefix, "env"), field<std::int64_t>(prefix, "n_kept"),
                          copied(field<Plain<int>>(prefix, "tokens"))});
    }
    return logits(prefixes.size(), [&](float* out) { engine_.extend_prefixes(prefixes, out); });
  }

  py::array_t<float> extend_beams(const Plain<int>& parents, const Plain<int>& tokens) {
    return extend_greedily(parents, tokens, 0).second;
  }

  std::pair<py::array_t<std::int64_t>, py::array_t<float>> extend_greedily(
      const Plain<int>& parents, const Plain<int>& tokens, int count) {
    const std::vector<int> from = copied(parents), added = copied(tokens);
    py::array_t<std::int64_t> chosen({py::ssize_t{count}, parents.size()});
    std::int64_t* more = chosen.mutable_data();
    return {chosen, logits(from.size(), [&](float* out) {
              engine_.extend_beams(from, added, count, more, out);
            })};
  }

 private:
  // Once the GIL is released, another thread could change the array after it has been checked.
  static std::vector<int> copied(const Plain<int>& array) {
    return {array.data(), array.data() + array.size()};
  }

  template <typename Work>
  py::array_t<float> logits(py::ssize_t n_rows, const Work& work) {
    py::array_t<float> result({n_rows, py::ssize_t{engine_.n_bins()}});
    float* out = result.mutable_data();
    exclusively_(true, [&] { work(out); });
    return result;
  }

  BeamEngine engine_;
  Exclusive exclusively_;
};

}  // namespace fastdt
