// An Actor behind Python's arguments and results.
#pragma once

#include "bindings/arguments.h"
#include "bindings/engines.h"
#include "bindings/gil.h"
#include "bindings/observations.h"
#include "engine/actor.h"

namespace fastdt {

class BoundActor {
 public:
  BoundActor(const py::bytes& encoded_rules, std::optional<int> num_envs, py::object engine,
             double deadline)
      : BoundActor(read_rules(view_of(encoded_rules)), num_envs, engine, deadline) {}

  py::object act(py::handle obs, py::handle reward, py::handle executed, py::handle first,
                 py::handle env_ids, py::handle action_mask, bool greedy) {
    const Clock::time_point start = Clock::now();
    const Selection rows = select(env_ids);
    const auto observations = reader_.read(obs, rows.count);
    return finish({.observations = observations.values, .greedy = greedy}, rows,
                  {reward, executed, first, action_mask}, start);
  }

  py::object act_without_obs(py::handle reward, py::handle executed, py::handle env_ids,
                             py::handle action_mask) {
    return finish({}, select(env_ids), {reward, executed, py::none(), action_mask}, Clock::now());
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

  py::array distributions() { return in_rows(actor_.distributions(), 2 * rules().n_actions + 1); }
  py::array window(int env) { return in_rows(actor_.window(env), rules().n_inputs()); }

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
  struct OptionalArguments {
    py::handle reward, executed, first, action_mask;
  };

  BoundActor(const EpisodeRules& rules, std::optional<int> num_envs, py::object engine,
             double deadline)
      : actor_(rules, engine_of(engine, rules, num_envs.value_or(1)), num_envs.value_or(1),
               deadline),
        reader_(actor_.rules),
        action_shape_(rules.action_space.shape.begin(), rules.action_space.shape.end()),
        batched_(num_envs.has_value()),
        native_(is_native(engine)) {}

  const EpisodeRules& rules() const { return actor_.rules; }

  static py::array in_rows(const std::vector<float>& values, py::ssize_t width) {
    return py::array_t<float>({std::ssize(values) / width, width}, values.data());
  }

  template <typename Work>
  void run(const Work& work) {
    // A loop without pauses must release the GIL here, or the other thread would never get it.
    const bool keeps = keeps_gil && Clock::now() - last_end_ > std::chrono::microseconds(200);
    native_ && !keeps ? without_gil(work) : work();
    if (keeps_gil) last_end_ = Clock::now();
  }

  // The part of a step that comes after its observations.
  py::object finish(ActCall call, const Selection& rows, OptionalArguments given,
                    Clock::time_point start) {
    call.n_rows = rows.count.value_or(1);
    call.env_ids = rows.ids;
    const py::ssize_t n_choices = rules().n_actions;
    const PerRow rewards(given.reward, "reward", rows.count),
        firsts(given.first, "first", rows.count);
    const PerRow applied(given.executed, "executed", rows.count, action_shape_);
    const PerRow mask(given.action_mask, "action_mask", rows.count, {&n_choices, 1});
    call.rewards = rewards.data();
    call.first = firsts.data();
    call.executed = applied.data();
    call.action_mask = mask.data();

    std::vector<py::ssize_t> shape(batched_, call.n_rows);
    shape.insert(shape.end(), action_shape_.begin(), action_shape_.end());
    std::int64_t choice;
    py::object result;
    if (!rules().discrete()) {
      py::array_t<float> actions(std::move(shape));
      call.actions = actions.mutable_data();
      result = std::move(actions);
    } else if (!shape.empty()) {
      py::array_t<std::int64_t> choices(std::move(shape));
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
    if (!result) return py::int_(choice);
    return rules().action_space.kind == Space::Kind::kBinary ? result.attr("astype")("int8")
                                                             : result;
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

  Actor actor_;
  const ObservationReader reader_;
  const std::vector<py::ssize_t> action_shape_;
  const bool batched_, native_;
  Clock::time_point last_end_{};
};

}  // namespace fastdt
