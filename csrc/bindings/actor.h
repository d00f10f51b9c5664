// An Actor behind Python's arguments and results.
#pragma once

#include "bindings/arguments.h"
#include "bindings/engines.h"
#include "bindings/gil.h"
#include "engine/actor.h"

namespace fastdt {

class BoundActor {
 public:
  BoundActor(const py::bytes& encoded_rules, std::optional<int> num_envs, py::object engine,
             double deadline)
      : BoundActor(read_rules(view_of(encoded_rules)), num_envs, engine, deadline) {}

  py::object act(py::handle obs, py::handle reward, py::handle executed, py::handle first,
                 py::handle env_ids) {
    const Clock::time_point start = Clock::now();
    const Selection rows = select(env_ids);
    const bool is_dict = !rules().observation_keys.empty();
    ActCall call{};
    const py::array observations =
        read_observations(is_dict ? flatten(obs, rows.count) : numbers(obs, "obs"), call);
    PerRow::require_shape(observations, "obs", rows.count, observation_shape_);
    return finish(call, rows, reward, executed, first, start);
  }

  py::object act_without_obs(py::handle reward, py::handle executed, py::handle env_ids) {
    return finish({}, select(env_ids), reward, executed, py::none(), Clock::now());
  }

  void reset(py::handle target_return, py::handle env_ids, py::handle horizon) {
    const Selection rows = select(env_ids);
    const PerRow targets(target_return, "target_return", rows.count);
    const PerRow horizons(horizon, "horizon", rows.count);
    actor_.reset(rows.count.value_or(1), rows.ids, targets.data(), horizons.data());
  }

  void prepare() {
    run([&] { actor_.prepare(); });
  }

  void check_swap(const py::bytes& rules) const { actor_.check_swap(read_rules(view_of(rules))); }

  void swap(const py::bytes& encoded_rules, py::object given) {
    if (is_native(given) != native_) throw py::value_error("the engine is of another kind");
    EpisodeRules next = read_rules(view_of(encoded_rules));
    auto engine = engine_of(given, next, actor_.num_envs());
    const auto work = [&] { actor_.swap(std::move(next), std::move(engine)); };
    native_ ? without_gil(work) : work();
  }

  py::dict health() const {
    using namespace py::literals;
    const Health& health = actor_.health;
    py::dict out_of_range;
    for (int channel = 0; const std::uint64_t count : health.out_of_range_by_channel) {
      if (count) out_of_range[py::str(rules().observation_name(channel))] = count;
      ++channel;
    }
    return py::dict("steps"_a = health.steps(), "latency_p50"_a = health.latency_quantile(0.5),
                    "latency_p99"_a = health.latency_quantile(0.99),
                    "latency_p999"_a = health.latency_quantile(0.999),
                    "latency_max"_a = health.latency_max(),
                    "deadline_misses"_a = std::uint64_t{health.deadline_misses},
                    "late_prefills"_a = std::uint64_t{health.late_prefills},
                    "dropped_frames"_a = std::uint64_t{health.dropped_frames},
                    "out_of_range"_a = out_of_range, "swaps"_a = std::uint64_t{health.swaps});
  }

  py::tuple episodes() const {
    py::array_t<std::int64_t> timesteps(actor_.num_envs());
    py::array_t<double> returns_to_go(actor_.num_envs()), targets(actor_.num_envs());
    for (int env = 0; env < actor_.num_envs(); ++env) {
      timesteps.mutable_at(env) = actor_.episode(env).timestep;
      returns_to_go.mutable_at(env) = actor_.episode(env).return_to_go;
      targets.mutable_at(env) = actor_.episode(env).target;
    }
    return py::make_tuple(timesteps, returns_to_go, targets);
  }

  Actor& core() { return actor_; }

  // The stub documents these two.
  py::object on_out_of_range = py::none();
  bool keeps_gil = false;

 private:
  struct Selection {
    std::optional<py::ssize_t> count;  // the number of rows, if the arguments are batched
    const std::int64_t* ids = nullptr;
    py::object owner;
  };

  BoundActor(const EpisodeRules& rules, std::optional<int> num_envs, py::object engine,
             double deadline)
      : actor_(rules, engine_of(engine, rules, num_envs.value_or(1)), num_envs.value_or(1),
               deadline),
        observation_shape_(rules.observation_shape.begin(), rules.observation_shape.end()),
        action_shape_(!rules.discrete(), rules.n_actions),
        batched_(num_envs.has_value()),
        native_(is_native(engine)) {}

  const EpisodeRules& rules() const { return actor_.rules; }

  template <typename Work>
  void run(const Work& work) {
    // A loop without pauses must release the GIL here, or the other thread would never get it.
    const bool keeps = keeps_gil && Clock::now() - last_end_ > std::chrono::microseconds(200);
    native_ && !keeps ? without_gil(work) : work();
    if (keeps_gil) last_end_ = Clock::now();
  }

  // The part of a step that comes after its observations.
  py::object finish(ActCall call, const Selection& rows, py::handle reward, py::handle executed,
                    py::handle first, Clock::time_point start) {
    call.n_rows = rows.count.value_or(1);
    call.env_ids = rows.ids;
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
    run([&] { actor_.act(call); });
    actor_.health.count_call(start);
    if (actor_.health.out_of_range && !on_out_of_range.is_none()) {
      std::exchange(on_out_of_range, py::none())(health()["out_of_range"]);
    }
    return result ? result : py::int_(choice);
  }

  Selection select(py::handle env_ids) const {
    if (env_ids.is_none()) return batched_ ? Selection{actor_.num_envs()} : Selection{};
    if (!batched_) throw py::value_error("env_ids needs a policy that was loaded with num_envs");
    const py::array given = numbers(env_ids, "env_ids");
    const char kind = given.dtype().kind();
    if (given.ndim() != 1 || (given.size() > 0 && kind != 'i' && kind != 'u')) {
      throw py::value_error(
          "env_ids must be a list of integers; np.flatnonzero makes one of a mask");
    }
    if (given.size() > actor_.num_envs()) {
      throw py::value_error("env_ids has " + std::to_string(given.size()) +
                            " entries, but num_envs is " + std::to_string(actor_.num_envs()));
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

  Actor actor_;
  const std::vector<py::ssize_t> observation_shape_, action_shape_;
  const bool batched_, native_;
  Clock::time_point last_end_{};
};

}  // namespace fastdt
