// The GPU engine's host side, for Python. Addresses and handles are not checked.
#pragma once

#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <memory>
#include <tuple>

#include "bindings/arguments.h"
#include "bindings/exclusive.h"
#include "engine/graph_engine.h"

namespace fastdt {

using DriverAddresses = std::array<std::uintptr_t, sizeof(CudaDriver) / sizeof(void*)>;

inline GraphStream make_graph_stream(const DriverAddresses& functions, CudaHandle stream) {
  return {std::bit_cast<CudaDriver>(functions), stream};
}

struct GraphEngineHandle {
  template <typename T>
  using Pinned = py::array_t<T, py::array::c_style>;

  std::shared_ptr<GraphEngine> engine;
  py::object owners;  // keeps the buffers and the graphs alive
  std::shared_ptr<Exclusive> exclusively = std::make_shared<Exclusive>();

  static GraphEngineHandle create(
      const GraphStream& stream, Pinned<std::int64_t> steps, Pinned<float> inputs,
      Pinned<float> outputs,
      const std::vector<std::tuple<int, CudaHandle, CudaHandle, CudaHandle>>& handles,
      int filling_steps, bool padded, py::object owner) {
    const int n = steps.shape(1);
    if (steps.shape(0) != 2 || inputs.shape(0) != n || outputs.shape(0) != n) {
      throw py::value_error("the buffers need a row for each environment");
    }
    const PinnedBuffers pinned{n,
                               static_cast<int>(inputs.shape(1)),
                               static_cast<int>(outputs.shape(1)),
                               steps.mutable_data(0),
                               steps.mutable_data(1),
                               inputs.mutable_data(),
                               outputs.mutable_data()};
    std::vector<StepGraphs> graphs;
    for (const auto& [size, step, next, given] : handles)
      graphs.push_back({size, step, next, given});
    return {std::make_shared<GraphEngine>(stream, pinned, std::move(graphs), filling_steps, padded),
            py::make_tuple(steps, inputs, outputs, owner)};
  }

  py::array_t<float> step(Plain<std::int64_t> env_ids, Plain<std::int64_t> timesteps,
                          Plain<float> inputs) const {
    const PinnedBuffers& pinned = engine->pinned();
    const py::ssize_t n = env_ids.size(), n_inputs = pinned.n_inputs;
    const auto exists = [&](std::int64_t env) { return env >= 0 && env < pinned.num_envs; };
    if (n > pinned.num_envs || !std::all_of(env_ids.data(), env_ids.data() + n, exists)) {
      throw py::value_error("env_ids does not fit the engine");
    }
    PerRow::require_shape(timesteps, "timesteps", n, {});
    PerRow::require_shape(inputs, "inputs", n, {&n_inputs, 1});
    py::array_t<float> outputs({n, py::ssize_t{pinned.n_outputs}});
    const StepBatch steps{static_cast<int>(n), env_ids.data(), timesteps.data(), inputs.data(),
                          outputs.mutable_data()};
    (*exclusively)(true, [&] { engine->step(steps); });
    return outputs;
  }

  void prepare() const {
    (*exclusively)(true, [&] { engine->prepare(); });
  }

  void forget() const {
    (*exclusively)(false, [&] { engine->forget(); });
  }
};

}  // namespace fastdt
