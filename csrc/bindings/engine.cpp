// fastdt._engine: see its stub for the interface.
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
#include "engine/cpu_engine.h"
#include "engine/episodes.h"
#include "program/reader.h"

namespace fastdt {
namespace {

// An engine written in Python. It is called with the GIL held.
class PythonEngine final : public Engine {
 public:
  PythonEngine(py::object engine, const EpisodeRules& rules)
      : engine_(std::move(engine)), n_inputs_(rules.n_inputs()), n_outputs_(rules.n_outputs()) {}

  void step(const StepBatch& steps) override {
    const py::ssize_t n = steps.n_rows;
    const Plain<float> outputs(engine_.attr("step")(Plain<std::int64_t>(n, steps.env_ids),
                                                    Plain<std::int64_t>(n, steps.timesteps),
                                                    Plain<float>({n, n_inputs_}, steps.inputs)));
    PerRow::require_shape(outputs, "the engine's result", n, {&n_outputs_, 1});
    std::copy_n(outputs.data(), outputs.size(), steps.outputs);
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
  std::shared_ptr<Exclusive> exclusively = std::make_shared<Exclusive>();

  bool refill(const py::bytes& program) const {
    bool fits = false;
    (*exclusively)(false, [&] { fits = refill_program(engine->idle_program(), view_of(program)); });
    return fits;
  }
};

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
                                bool background, const std::string& precision,
                                const std::string& instruction_set) {
  auto read =
      read_program(view_of(program), kernels_named(instruction_set), precision_named(precision));
  return {std::make_unique<CpuEngine>(std::move(read), num_envs, threads, background),
          instruction_set};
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

// Joins an EpisodeTracker to an engine, and converts Python's arguments and results for them.
class Actor {
 public:
  Actor(const py::bytes& encoded_rules, std::optional<int> num_envs, py::object engine)
      : episodes_(read_rules(view_of(encoded_rules)), num_envs.value_or(1)),
        observation_shape_(rules().observation_shape.begin(), rules().observation_shape.end()),
        action_shape_(!rules().discrete(), rules().n_actions),
        batched_(num_envs.has_value()),
        native_(py::isinstance<CpuEngineHandle>(engine) ||
                py::isinstance<GraphEngineHandle>(engine)),
        owner_(engine) {
    if (!native_) {
      engine_ = std::make_unique<PythonEngine>(std::move(engine), rules());
    } else if (py::isinstance<CpuEngineHandle>(engine)) {
      const auto& cpu = engine.cast<const CpuEngineHandle&>();
      const Program& program = cpu.engine->program();
      adopt(cpu, cpu.engine->num_envs(), program.n_inputs, program.outputs.width);
    } else {
      const auto& gpu = engine.cast<const GraphEngineHandle&>();
      const PinnedBuffers& pinned = gpu.engine->pinned();
      adopt(gpu, pinned.num_envs, pinned.n_inputs, pinned.n_outputs);
    }
  }

  py::object act(py::handle obs, py::handle reward, py::handle executed, py::handle first,
                 py::handle env_ids) {
    const Selection rows = select(env_ids);
    ActCall call{.n_rows = static_cast<int>(rows.count.value_or(1)), .env_ids = rows.ids};
    const bool is_dict = !rules().observation_keys.empty();
    const py::array observations =
        read_observations(is_dict ? flatten(obs, rows.count) : numbers(obs, "obs"), call);
    PerRow::require_shape(observations, "obs", rows.count, observation_shape_);
    const PerRow rewards(reward, "reward", rows.count), firsts(first, "first", rows.count);
    const PerRow applied(executed, "executed", rows.count, action_shape_);
    call.rewards = rewards.data();
    call.first = firsts.data();
    call.executed = applied.data();

    std::int64_t choice;
    py::object result;
    if (!rules().discrete()) {
      auto actions = batched_ ? py::array_t<float>({call.n_rows, rules().n_actions})
                              : py::array_t<float>(rules().n_actions);
      call.actions = actions.mutable_data();
      result = std::move(actions);
    } else if (batched_) {
      py::array_t<std::int64_t> choices(call.n_rows);
      call.choices = choices.mutable_data();
      result = std::move(choices);
    } else {
      call.choices = &choice;
    }
    (*lock_)(native_, [&] { episodes_.act(call, *engine_); });
    return result ? result : py::int_(choice);
  }

  void reset(py::handle target_return, py::handle env_ids, py::handle horizon) {
    const Selection rows = select(env_ids);
    const PerRow targets(target_return, "target_return", rows.count);
    const PerRow horizons(horizon, "horizon", rows.count);
    (*lock_)(false, [&] {
      episodes_.reset(rows.count.value_or(1), rows.ids, targets.data(), horizons.data());
    });
  }

  void prepare() {
    (*lock_)(native_, [&] { engine_->prepare(); });
  }

  void restart(std::uint64_t seed) {
    (*lock_)(false, [&] { episodes_.restart(seed); });
  }

  void reseed(std::uint64_t seed) {
    (*lock_)(false, [&] { episodes_.reseed(seed); });
  }

  bool missed_reward() const { return episodes_.missed_reward(); }

 private:
  struct Selection {
    std::optional<py::ssize_t> count;  // the number of rows, if the arguments are batched
    const std::int64_t* ids = nullptr;
    py::object owner;
  };

  const EpisodeRules& rules() const { return episodes_.rules(); }

  void adopt(const auto& handle, int num_envs, int n_inputs, int n_outputs) {
    if (num_envs != episodes_.num_envs() || n_inputs != rules().n_inputs() ||
        n_outputs != rules().n_outputs()) {
      throw py::value_error("the engine was built for another model");
    }
    engine_ = handle.engine;
    lock_ = handle.exclusively;
  }

  Selection select(py::handle env_ids) const {
    if (env_ids.is_none()) return batched_ ? Selection{episodes_.num_envs()} : Selection{};
    if (!batched_) throw py::value_error("env_ids needs a policy that was loaded with num_envs");
    const py::array given = numbers(env_ids, "env_ids");
    const char kind = given.dtype().kind();
    if (given.ndim() != 1 || (given.size() > 0 && kind != 'i' && kind != 'u')) {
      throw py::value_error(
          "env_ids must be a list of integers; np.flatnonzero makes one of a mask");
    }
    if (given.size() > episodes_.num_envs()) {
      throw py::value_error("env_ids has " + std::to_string(given.size()) +
                            " entries, but num_envs is " + std::to_string(episodes_.num_envs()));
    }
    Plain<std::int64_t> ids(given);
    return {ids.size(), ids.data(), std::move(ids)};
  }

  // A dict's entries side by side, in the order of the rules' keys.
  py::array flatten(py::handle obs, std::optional<py::ssize_t> n_rows) const {
    if (!PyDict_Check(obs.ptr()) &&
        !py::isinstance(obs, py::module_::import("collections.abc").attr("Mapping"))) {
      std::string names;
      for (const auto& key : rules().observation_keys)
        names += (names.empty() ? "" : ", ") + key.name;
      throw py::type_error("obs must be a dict with the keys " + names + ", not " +
                           Py_TYPE(obs.ptr())->tp_name);
    }
    const py::ssize_t width = rules().observation_size();
    py::array_t<double> flat =
        n_rows ? py::array_t<double>({*n_rows, width}) : py::array_t<double>(width);
    double* column = flat.mutable_data();
    for (const auto& [key, shape] : rules().observation_keys) {
      if (!obs.contains(key)) throw py::value_error("obs has no key '" + key + "'");
      const std::string name = "obs['" + key + "']";
      const Plain<double> part(numbers(obs[py::str(key)], name.c_str()));
      PerRow::require_shape(part, name.c_str(), n_rows,
                            std::vector<py::ssize_t>(shape.begin(), shape.end()));
      const py::ssize_t size = part.size() / std::max<py::ssize_t>(n_rows.value_or(1), 1);
      for (py::ssize_t row = 0; row < n_rows.value_or(1); ++row) {
        std::copy_n(part.data() + row * size, size, column + row * width);
      }
      column += size;
    }
    return flat;
  }

  // The usual dtypes are read where they lie; the others are converted.
  static py::array read_observations(const py::array& given, ActCall& call) {
    const auto read_as = [&]<typename T>(T) -> py::array {
      const bool plain =
          (given.flags() & kPlain) == kPlain && py::isinstance<py::array_t<T>>(given);
      py::array array = plain ? given : Plain<T>(given);
      call.observations = static_cast<const T*>(array.data());
      return array;
    };
    const char type = given.dtype().char_();
    return type == 'f' ? read_as(0.f) : type == 'B' ? read_as(std::uint8_t{}) : read_as(0.);
  }

  EpisodeTracker episodes_;
  const std::vector<py::ssize_t> observation_shape_, action_shape_;
  const bool batched_, native_;
  const py::object owner_;  // keeps alive whatever the engine borrows
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Exclusive> lock_ = std::make_shared<Exclusive>();
};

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
    read_program(view_of(program), *simd::available_kernels().front(), Precision::kFloat32);
  });
  sealed<CpuEngineHandle>(module, "CpuEngine")
      .def_static("create", &make_cpu_engine, "program"_a, "num_envs"_a, "threads"_a,
                  "background"_a, "precision"_a, "instruction_set"_a)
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
  sealed<Actor>(module, "Actor")
      .def_static("create",
                  [](const py::bytes& rules, std::optional<int> num_envs, py::object engine) {
                    return std::make_unique<Actor>(rules, num_envs, std::move(engine));
                  })
      .def("act", &Actor::act)
      .def("reset", &Actor::reset, "target_return"_a, "env_ids"_a, "horizon"_a = py::none())
      .def("prepare", &Actor::prepare)
      .def("restart", &Actor::restart)
      .def("reseed", &Actor::reseed)
      .def_property_readonly("missed_reward", &Actor::missed_reward);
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
