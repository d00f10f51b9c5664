// fastdt._engine: see its stub for the interface.
#include "bindings/actor.h"
#include "bindings/arguments.h"
#include "bindings/beams.h"
#include "bindings/dlpack.h"
#include "bindings/exclusive.h"
#include "bindings/graphs.h"
#include "bindings/sealed.h"
#include "bindings/traced_calls.h"
#include "bindings/training.h"
#include "bindings/watch.h"
#include "bindings/windows.h"
#include "program/file.h"
#include "program/reader.h"

namespace fastdt {
namespace {

const simd::Kernels& kernels_named(const std::string& instruction_set) {
  for (const simd::Kernels* kernels : simd::available_kernels()) {
    if (kernels->name == instruction_set) return *kernels;
  }
  throw py::value_error("this processor cannot run the instruction set " + instruction_set);
}

Precision precision_named(const std::string& name) {
  constexpr std::array kNames{"float32", "bfloat16", "int16", "int8"};
  const auto found = std::ranges::find(kNames, name);
  if (found == kNames.end()) throw py::value_error("the CPU has no precision " + name);
  return Precision(found - kNames.begin());
}

CpuEngineHandle make_cpu_engine(const py::bytes& program, int num_envs, int threads,
                                bool background, bool busy_wait, const std::string& precision,
                                const std::string& instruction_set) {
  CpuEngineHandle handle{nullptr, instruction_set};
  without_gil([&, bytes = view_of(program)] {
    auto read = read_program(bytes, kernels_named(instruction_set), precision_named(precision));
    handle.engine = std::make_shared<CpuEngine>(std::move(read), num_envs, threads,
                                                background_of(background, busy_wait));
  });
  return handle;
}

auto make_window_engine(const py::bytes& program, const py::bytes& units, int threads,
                        const std::string& precision, const std::string& instruction_set) {
  auto read =
      read_program(view_of(program), kernels_named(instruction_set), precision_named(precision));
  return std::make_unique<BoundWindowEngine>(std::move(read), read_rules(view_of(units)), threads);
}

auto make_shared_engine(const py::bytes& program, const std::vector<std::pair<int, int>>& inputs,
                        int threads, const std::string& precision,
                        const std::string& instruction_set) {
  auto read =
      read_program(view_of(program), kernels_named(instruction_set), precision_named(precision));
  std::vector<Columns> columns;
  for (const auto& [offset, width] : inputs) columns.push_back({offset, width});
  return std::make_shared<SharedWindowEngine>(std::move(read), std::move(columns), threads);
}

auto make_beam_engine(const py::bytes& program, int num_envs, int group_size, int n_beams,
                      int beam_tokens, int prefix_tokens, int threads, const std::string& precision,
                      const std::string& instruction_set) {
  const BeamLimits limits{num_envs, group_size, n_beams, beam_tokens, prefix_tokens};
  return std::make_unique<BoundBeamEngine>(program, kernels_named(instruction_set),
                                           precision_named(precision), limits, threads);
}

}  // namespace

PYBIND11_MODULE(_engine, module) {
  using namespace py::literals;
  limit_memory(py::module_::import("fastdt._util.memory").attr("PHYSICAL_MEMORY").cast<double>());
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const simd::Kernels* kernels : simd::available_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("check_program", [](const py::bytes& program) {
    without_gil([bytes = view_of(program)] {
      read_program(bytes, *simd::available_kernels().front(), Precision::kFloat32);
    });
  });
  module.def("check_program_file", [](const py::bytes& file) {
    without_gil([bytes = view_of(file)] { read_program_file(bytes); });
  });
  module.def("checksum", [](const py::bytes& contents) { return checksum_of(view_of(contents)); });
  sealed<CpuEngineHandle>(module, "CpuEngine")
      .def_static("create", &make_cpu_engine, "program"_a, "num_envs"_a, "threads"_a,
                  "background"_a, "busy_wait"_a, "precision"_a, "instruction_set"_a)
      .def("refill", &CpuEngineHandle::refill)
      .def_readonly("kernels", &CpuEngineHandle::kernels);
  sealed<GraphStream>(module, "GraphStream")
      .def_static("create", &make_graph_stream)
      .def("run", [](const GraphStream& stream, const std::vector<CudaHandle>& graphs) {
        without_gil([&] { stream.run(graphs); });
      });
  sealed<GraphEngineHandle>(module, "GraphEngine")
      .def_static("create", &GraphEngineHandle::create)
      .def("step", &GraphEngineHandle::step)
      .def("prepare", &GraphEngineHandle::prepare)
      .def("forget", &GraphEngineHandle::forget);
  sealed<BoundActor>(module, "Actor")
      .def_static(
          "create",
          [](const py::bytes& rules, std::optional<int> num_envs, py::object engine,
             double deadline) {
            return std::make_unique<BoundActor>(rules, num_envs, std::move(engine), deadline);
          },
          "rules"_a, "num_envs"_a, "engine"_a, "deadline"_a = 0)
      .def("act", &BoundActor::act, "obs"_a, "reward"_a, "executed"_a, "first"_a, "env_ids"_a,
           "action_mask"_a = py::none(), "greedy"_a = false)
      .def("act_without_obs", &BoundActor::act_without_obs)
      .def("reset", &BoundActor::reset, "target_return"_a, "env_ids"_a, "horizon"_a = py::none())
      .def("prepare", &BoundActor::prepare)
      .def("check_swap", &BoundActor::check_swap)
      .def("swap", &BoundActor::swap)
      .def("health", &BoundActor::health)
      .def("episodes", &BoundActor::episodes)
      .def("distributions", &BoundActor::distributions)
      .def("window", &BoundActor::window)
      .def("clear_health", [](BoundActor& self) { self.core().health.clear(); })
      .def("restart", [](BoundActor& self, std::uint64_t seed) { self.core().restart(seed); })
      .def("reseed", [](BoundActor& self, std::uint64_t seed) { self.core().reseed(seed); })
      .def("save", [](BoundActor& self) { return py::bytes(self.core().save()); })
      .def("restore",
           [](BoundActor& self, const py::bytes& state) { self.core().restore(view_of(state)); })
      .def_readwrite("on_out_of_range", &BoundActor::on_out_of_range)
      .def_readwrite("keeps_gil", &BoundActor::keeps_gil)
      .def_property_readonly("missed_reward",
                             [](BoundActor& self) { return self.core().missed_reward(); });
  sealed<BoundWindowEngine>(module, "WindowEngine")
      .def_static("create", &make_window_engine)
      .def("run", &BoundWindowEngine::run)
      .def("prepare", &BoundWindowEngine::prepare)
      .def_property_readonly("n_computed", &BoundWindowEngine::n_computed);
  sealed<SharedWindowEngine, std::shared_ptr<SharedWindowEngine>>(module, "TracedEngine")
      .def_static("create", &make_shared_engine)
      .def("prepare",
           [](SharedWindowEngine& shared) {
             shared.exclusively(true, [&] { shared.engine.prepare(); });
           })
      .def_property_readonly("n_computed", [](const SharedWindowEngine& shared) {
        return shared.engine.n_computed();
      });
  sealed<TracedCall>(module, "TracedCall")
      .def_static("create",
                  [](std::shared_ptr<SharedWindowEngine> engine, py::handle layout) {
                    if (!engine) throw py::type_error("expected an engine");
                    return std::make_unique<TracedCall>(std::move(engine), layout);
                  })
      .def("run", &TracedCall::run);
  sealed<BoundBeamEngine>(module, "BeamEngine")
      .def_static("create", &make_beam_engine)
      .def("extend_prefixes", &BoundBeamEngine::extend_prefixes)
      .def("extend_beams", &BoundBeamEngine::extend_beams)
      .def("extend_greedily", &BoundBeamEngine::extend_greedily)
      .def_readonly("kernels", &BoundBeamEngine::kernels)
      .def_readonly("group_size", &BoundBeamEngine::group_size);
  sealed<BoundTrainingKernels>(module, "TrainingKernels")
      .def_static("create",
                  [](const std::string& name) { return BoundTrainingKernels(kernels_named(name)); })
      .def("multiply", &BoundTrainingKernels::multiply)
      .def("attend", &BoundTrainingKernels::attend)
      .def("attend_backward", &BoundTrainingKernels::attend_backward)
      .def("run_block", &BoundTrainingKernels::run_block)
      .def("run_block_backward", &BoundTrainingKernels::run_block_backward)
      .def("relu_conv", &BoundTrainingKernels::relu_conv)
      .def("relu_conv_backward", &BoundTrainingKernels::relu_conv_backward);
  sealed<Fingerprint>(module, "Fingerprint")
      .def_static("of",
                  [](std::vector<py::array> arrays) { return Fingerprint(std::move(arrays)); })
      .def("rows_match", &Fingerprint::rows_match)
      .def("all_match", &Fingerprint::all_match);
  module.def("array_of", &array_of);
  module.def("prefetch", &prefetch);
  module.def("same_values", &same_values);
}

}  // namespace fastdt
