// Builds a Program from a fastdt.compiler.program.Program.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <memory>
#include <string>

#include "engine/program.h"

namespace fastdt {

namespace py = pybind11;

template <typename T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

// The enumerator whose name, in `names`, is the text of the field.
template <typename Enum>
Enum choice(py::handle object, const char* name, std::initializer_list<const char*> names) {
  const auto text = field<std::string>(object, name);
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) throw py::value_error("unknown " + std::string(name) + ": " + text);
  return static_cast<Enum>(found - names.begin());
}

class ProgramReader {
 public:
  static std::unique_ptr<Program> read(py::handle source, const simd::Kernels& kernels,
                                       bool bfloat16) {
    std::size_t bytes = 0;
    for (const char* stage : kStages) {
      for (py::handle op : source.attr(stage).attr("ops")) {
        for (const char* name : {"weight", "table", "distance_keys", "distance_bias"}) {
          const py::object array = py::getattr(op, name, py::none());
          if (!array.is_none()) bytes += field<std::size_t>(array, "nbytes") + 4096;
        }
      }
    }
    auto program = std::make_unique<Program>(kernels, bytes);
    program->caches = caches(source);
    ProgramReader reader{*program, bfloat16};
    program->encode = reader.stage(source.attr("encode"));
    program->token = reader.stage(source.attr("token"));
    program->window = reader.stage(source.attr("window"));
    program->final = reader.stage(source.attr("final"));
    for (py::handle token : source.attr("tokens")) program->tokens.push_back(columns(token));
    program->n_inputs = field<int>(source, "n_inputs");
    program->n_kept = field<int>(source, "n_kept");
    program->n_carried = field<int>(source, "n_carried");
    program->outputs = columns(source.attr("outputs"));
    program->context = field<int>(source, "context");
    program->window_steps = field<int>(source, "window_steps");
    program->sliding = field<bool>(source, "sliding");
    program->action_token = field<bool>(source, "action_token");
    program->padding = reader.keep(source.attr("padding"));
    return program;
  }

  // Overwrites the weights with those of a source that has the same ops. If its caches differ,
  // changes nothing and returns false.
  static bool refill(Program& program, py::handle source, bool bfloat16) {
    if (caches(source) != program.caches) return false;
    program.rewind();
    ProgramReader reader{program, bfloat16};
    for (const char* stage : kStages) reader.stage(source.attr(stage));
    reader.keep(source.attr("padding"));
    return true;
  }

 private:
  using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;

  static constexpr const char* kStages[] = {"encode", "token", "window", "final"};

  ProgramReader(Program& program, bool bfloat16) : program_(program), bfloat16_(bfloat16) {}

  static std::span<const float> view(const Floats& array) {
    return {array.data(), static_cast<std::size_t>(array.size())};
  }
  static Columns columns(py::handle source) {
    return {field<int>(source, "offset"), field<int>(source, "width")};
  }
  static std::vector<CacheShape> caches(py::handle source) {
    std::vector<CacheShape> read;
    for (py::handle cache : source.attr("caches")) {
      const auto reaches = field<std::optional<std::vector<int>>>(cache, "reaches");
      read.push_back({field<int>(cache, "n_heads"), field<int>(cache, "head_size"),
                      reaches.value_or(std::vector<int>())});
    }
    return read;
  }
  static simd::Activation activation(py::handle op) {
    return choice<simd::Activation>(op, "activation",
                                    {"identity", "relu", "gelu", "gelu_tanh", "tanh", "silu"});
  }

  std::span<const float> keep(py::handle array) {
    return array.is_none() ? std::span<const float>() : program_.keep(view(array.cast<Floats>()));
  }

  Linear linear(py::handle op) {
    using enum simd::Packing;
    auto packing = field<bool>(op, "sparse_source") ? kSparseInput : kDense;
    if (bfloat16_ && !field<bool>(op, "full_precision")) packing = kBfloat16;
    Linear read{columns(op.attr("source")),
                columns(op.attr("target")),
                {},
                activation(op),
                field<bool>(op, "accumulate")};
    const auto weight = field<Floats>(op, "weight"), bias = field<Floats>(op, "bias");
    for (py::ssize_t group = 0, n_groups = weight.shape(0); group < n_groups; ++group) {
      const auto part = [&](const Floats& array) {
        return view(array).subspan(group * (array.size() / n_groups), array.size() / n_groups);
      };
      read.groups.push_back(program_.pack(part(weight), part(bias), packing));
    }
    return read;
  }

  Conv conv(py::handle op) {
    const auto packing = bfloat16_ ? simd::Packing::kBfloat16 : simd::Packing::kDense;
    return {
        columns(op.attr("source")),
        columns(op.attr("target")),
        program_.pack(view(field<Floats>(op, "weight")), view(field<Floats>(op, "bias")), packing),
        activation(op),
        field<std::vector<int>>(op, "origins"),
        field<std::vector<int>>(op, "runs"),
        field<int>(op, "run_length")};
  }

  Attend attend(py::handle op) {
    Attend read{columns(op.attr("queries")), columns(op.attr("target")), field<int>(op, "cache"),
                field<int>(op, "n_heads"), field<bool>(op, "accumulate")};
    const auto bias = field<std::optional<Floats>>(op, "distance_bias");
    if (!bias) return read;
    const auto keys = field<std::optional<Floats>>(op, "distance_keys");
    const CacheShape& cache = program_.caches.at(read.cache);
    const std::size_t n = bias->shape(1), size = keys ? cache.head_size : 0;
    if (keys && std::size_t(keys->size()) != bias->size() * size) throw py::value_error("bad keys");
    for (std::size_t head = 0; head < bias->size() / std::max<std::size_t>(n, 1); ++head) {
      const std::size_t count =
          cache.reaches.empty() ? n : std::min<std::size_t>(n, cache.reaches.at(head));
      read.distances.push_back(program_.pack_distances(
          keys ? view(*keys).subspan(head * n * size, count * size) : std::span<const float>(),
          view(*bias).subspan(head * n, count)));
    }
    return read;
  }

  Op read_op(py::handle op) {
    const auto kind = field<std::string>(py::type::handle_of(op), "__name__");
    const auto at = [&](const char* name) { return columns(op.attr(name)); };
    if (kind == "Linear") return linear(op);
    if (kind == "Conv") return conv(op);
    if (kind == "Norm") {
      return Norm{at("source"), at("target"), field<float>(op, "eps"), keep(op.attr("gain")),
                  keep(op.attr("bias"))};
    }
    if (kind == "Activate") return Activate{at("target"), activation(op)};
    if (kind == "Copy") return Copy{at("source"), at("target"), field<bool>(op, "accumulate")};
    if (kind == "AddPosition") {
      return AddPosition{
          at("target"), keep(op.attr("table")),
          choice<AddPosition::Index>(
              op, "index", {"timestep", "newest_timestep", "slot_from_start", "slot_from_end"})};
    }
    if (kind == "Append") return Append{at("keys"), at("values"), field<int>(op, "cache")};
    if (kind == "Attend") return attend(op);
    if (kind == "Gate") {
      return Gate{at("gate"), at("source"), at("target"),
                  choice<bool>(op, "activation", {"identity", "tanh"}),
                  choice<simd::Keep>(op, "keep", {"none", "rest", "all"})};
    }
    if (kind == "Carry")
      return Carry{at("state"), choice<bool>(op, "direction", {"load", "store"})};
    throw py::value_error("the CPU engine has no op " + kind);
  }

  Stage stage(py::handle source) {
    Stage read{{}, field<int>(source, "width")};
    for (py::handle op : source.attr("ops")) read.ops.push_back(read_op(op));
    return read;
  }

  Program& program_;
  const bool bfloat16_;
};

}  // namespace fastdt
