// The engines that Python can give an Actor.
#pragma once

#include "bindings/arguments.h"
#include "bindings/graphs.h"
#include "engine/cpu_engine.h"
#include "program/reader.h"
#include "program/rules.h"

namespace fastdt {

// An engine written in Python. It is called with the GIL held.
class PythonEngine final : public Engine {
 public:
  PythonEngine(py::object engine, const EpisodeRules& rules)
      : engine_(std::move(engine)), n_inputs_(rules.n_inputs()), n_outputs_(rules.n_outputs()) {}

  bool step(const StepBatch& steps) override {
    const py::ssize_t n = steps.n_rows;
    const Plain<float> outputs(engine_.attr("step")(Plain<std::int64_t>(n, steps.env_ids),
                                                    Plain<std::int64_t>(n, steps.timesteps),
                                                    Plain<float>({n, n_inputs_}, steps.inputs)));
    PerRow::require_shape(outputs, "the engine's result", n, {&n_outputs_, 1});
    std::copy_n(outputs.data(), outputs.size(), steps.outputs);
    return true;
  }
  void prepare() override { engine_.attr("prepare")(); }

 private:
  py::object engine_;
  py::ssize_t n_inputs_, n_outputs_;
};

// A CPU engine, which outlives its Actor when the weights are refilled.
struct CpuEngineHandle {
  std::shared_ptr<CpuEngine> engine;
  std::string kernels;

  bool refill(const py::bytes& program) const {
    return refill_program(engine->idle_program(), view_of(program));
  }
};

// Whether it runs without the GIL.
inline bool is_native(py::handle engine) {
  return py::isinstance<CpuEngineHandle>(engine) || py::isinstance<GraphEngineHandle>(engine);
}

// The result may be destroyed with or without the GIL.
inline std::shared_ptr<Engine> engine_of(py::object given, const EpisodeRules& rules,
                                         int num_envs) {
  const auto require_fit = [&](int n_envs, int n_inputs, int n_outputs) {
    if (n_envs != num_envs || n_inputs != rules.n_inputs() || n_outputs != rules.n_outputs()) {
      throw py::value_error("the engine was built for another model");
    }
  };
  if (py::isinstance<CpuEngineHandle>(given)) {
    const std::shared_ptr<CpuEngine>& cpu = given.cast<const CpuEngineHandle&>().engine;
    require_fit(cpu->num_envs(), cpu->program().n_inputs, cpu->program().outputs.width);
    return cpu;
  }
  std::shared_ptr<Engine> engine;
  if (py::isinstance<GraphEngineHandle>(given)) {
    const std::shared_ptr<GraphEngine>& gpu = given.cast<const GraphEngineHandle&>().engine;
    require_fit(gpu->pinned().num_envs, gpu->pinned().n_inputs, gpu->pinned().n_outputs);
    engine = gpu;
  } else {
    engine = std::make_shared<PythonEngine>(given, rules);
  }
  return {engine.get(), [engine, given](Engine*) mutable {
            const py::gil_scoped_acquire gil;
            engine.reset();
            given = {};  // it kept alive whatever the engine borrows
          }};
}

}  // namespace fastdt
