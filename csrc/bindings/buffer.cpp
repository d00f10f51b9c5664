// fastdt._buffer: NumPy arrays in and out of csrc/buffer. fastdt/data is its only caller.
#include "buffer/buffer.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <system_error>

#include "bindings/gil.h"
#include "bindings/sealed.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace fastdt::buffer {
namespace {

// An array's memory, as `T`s. The core checks every size, so no array can make it overrun.
template <typename T>
std::span<T> memory(const py::handle& object, size_t alignment = alignof(T)) {
  if (!py::isinstance<py::array>(object)) throw py::type_error("expected a NumPy array");
  auto array = py::reinterpret_borrow<py::array>(object);
  const char kind = array.dtype().kind();
  if (kind != 'f' && kind != 'i' && kind != 'u' && kind != 'b') refuse("arrays must hold numbers");
  if (!(array.flags() & py::array::c_style)) refuse("arrays must be contiguous");
  if (!std::is_const_v<T> && !array.writeable()) refuse("output arrays must be writable");
  if (array.size() == 0) return {};
  if (reinterpret_cast<uintptr_t>(array.data()) % alignment) refuse("arrays must be aligned");
  return {static_cast<T*>(const_cast<void*>(array.data())), array.nbytes() / sizeof(T)};
}

// Arrays of sizes and indices are copied, because another thread could change them after they have
// been checked.
template <typename T>
std::vector<T> snapshot(const py::handle& array) {
  const std::span<const T> values = memory<const T>(array);
  return {values.begin(), values.end()};
}

template <typename T>
py::array to_numpy(std::vector<T> values) {
  using Item = std::conditional_t<std::is_same_v<T, std::byte>, uint8_t, T>;
  auto* owned = new std::vector<T>(std::move(values));
  const py::capsule owner(owned, [](void* p) { delete static_cast<std::vector<T>*>(p); });
  return py::array_t<Item>(owned->size(), reinterpret_cast<Item*>(owned->data()), owner);
}

template <typename Work>
auto released(Work work) {
  std::optional<decltype(work())> result;
  without_gil([&] { result.emplace(work()); });
  return std::move(*result);
}

// The enumerator whose place in `names` holds `name`.
template <typename Enum>
Enum choose(const char* option, const std::string& name, std::vector<std::string> names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) refuse("unknown ", option, ": ", name);
  return static_cast<Enum>(found - names.begin());
}

std::span<const std::byte> frame_memory(const Buffer& buffer, const py::handle& array) {
  return memory<const std::byte>(array, buffer.layout().images ? 1 : 4);
}

void add(Buffer& buffer, const py::tuple& packed, int64_t first_number) {
  const auto lengths = snapshot<int64_t>(packed[0]);
  const auto flags = snapshot<uint8_t>(packed[1]);
  const PackedEpisodes episodes{lengths,
                                flags,
                                frame_memory(buffer, packed[2]),
                                frame_memory(buffer, packed[3]),
                                memory<const std::byte>(packed[4], 4),
                                memory<const float>(packed[5])};
  check_range("first_number", first_number, 0, kMaxSteps);
  without_gil([&] { buffer.add(episodes, first_number); });
}

py::tuple copy(const Buffer& buffer, const py::array& indices) {
  const auto wanted = snapshot<int64_t>(indices);
  OwnedEpisodes copied = released([&] { return buffer.copy(wanted); });
  return py::make_tuple(to_numpy(std::move(copied.lengths)), to_numpy(std::move(copied.flags)),
                        to_numpy(std::move(copied.edges)), to_numpy(std::move(copied.frames)),
                        to_numpy(std::move(copied.actions)), to_numpy(std::move(copied.rewards)));
}

void start_episodes(Buffer& buffer, const py::array& env_ids, const py::array& observations) {
  const auto ids = snapshot<int64_t>(env_ids);
  const auto frames = frame_memory(buffer, observations);
  without_gil([&] { buffer.start_episodes(ids, frames); });
}

void add_steps(Buffer& buffer, const py::array& env_ids, const py::array& observations,
               const py::array& actions, const py::array& rewards, const py::array& terminated,
               const py::array& truncated, const std::optional<std::string>& autoreset) {
  const auto ids = snapshot<int64_t>(env_ids);
  const EnvSteps steps{ids,
                       frame_memory(buffer, observations),
                       memory<const std::byte>(actions, 4),
                       memory<const float>(rewards),
                       memory<const uint8_t>(terminated),
                       memory<const uint8_t>(truncated),
                       autoreset
                           ? choose<Autoreset>("autoreset", *autoreset, {"next_step", "same_step"})
                           : Autoreset::kUnstated};
  without_gil([&] { buffer.add_steps(steps); });
}

Statistics statistics_in(const py::tuple& saved, const Layout& layout) {
  Statistics statistics(layout);
  statistics.steps = saved[0].cast<int64_t>();
  statistics.mean = snapshot<double>(saved[1]);
  statistics.squared_deviations = snapshot<double>(saved[2]);
  statistics.action_low = snapshot<float>(saved[3]);
  statistics.action_high = snapshot<float>(saved[4]);
  return statistics;
}

void load(Buffer& buffer, const py::array& lengths, const py::array& flags, const py::array& edges,
          int descriptor, std::array<int64_t, 3> offsets, bool map, const py::tuple& saved) {
  const auto own_lengths = snapshot<int64_t>(lengths);
  const auto own_flags = snapshot<uint8_t>(flags);
  const PackedEpisodes table{own_lengths, own_flags, frame_memory(buffer, edges), {}, {}, {}};
  const StepFiles files{
      {descriptor, offsets[0], map}, {descriptor, offsets[1], map}, {descriptor, offsets[2], map}};
  const Statistics statistics = statistics_in(saved, buffer.layout());
  without_gil([&] { buffer.load(table, files, statistics); });
}

// `arrays` is a Windows or a Transitions of fastdt/data/batches.py.
Batch batch_in(const py::tuple& arrays, const Layout& layout, const Request& request) {
  const size_t value_bytes = layout.images && !request.normalize ? 1 : 4;
  Batch batch;
  batch.observations = memory<std::byte>(arrays[0], value_bytes);
  batch.actions = memory<std::byte>(arrays[1], layout.discrete() ? 8 : 4);
  batch.rewards = memory<float>(arrays[2]);
  batch.horizons = memory<int64_t>(arrays[6]);
  if (request.transitions) {
    batch.next_observations = memory<std::byte>(arrays[3], value_bytes);
    batch.terminated = memory<uint8_t>(arrays[4]);
    batch.truncated = memory<uint8_t>(arrays[5]);
  } else {
    batch.returns_to_go = memory<float>(arrays[3]);
    batch.timesteps = memory<int64_t>(arrays[4]);
    batch.mask = memory<uint8_t>(arrays[5]);
  }
  return batch;
}

void fill_batch(Buffer& buffer, Request request, std::optional<uint64_t> seed,
                const py::tuple& arrays, const py::object& reward_function,
                const py::object& steps) {
  if (!steps.is_none()) request.given_steps = memory<const int64_t>(steps);
  Batch batch = batch_in(arrays, buffer.layout(), request);
  PendingRewards pending = released([&] { return buffer.sample(request, seed, batch); });
  if (pending.tails.empty()) return;
  const std::array<int64_t, 2> shape{pending.steps, request.hindsight->goal_size};
  const py::object rewards = reward_function(to_numpy(std::move(pending.achieved)).reshape(shape),
                                             to_numpy(std::move(pending.desired)).reshape(shape));
  batch = batch_in(arrays, buffer.layout(), request);  // the function could have resized them
  pending.finish(memory<const float>(rewards), batch);
}

py::tuple episode_table(const Buffer& buffer) {
  std::vector<int64_t> lengths;
  std::vector<double> returns;
  std::vector<uint8_t> flags;
  for (const Episode& episode : released([&] { return buffer.episodes(); })) {
    lengths.push_back(episode.length);
    returns.push_back(episode.total);
    flags.push_back(episode.flags);
  }
  return py::make_tuple(to_numpy(std::move(lengths)), to_numpy(std::move(returns)),
                        to_numpy(std::move(flags)));
}

py::tuple to_tuple(const Statistics& seen) {
  return py::make_tuple(seen.steps, to_numpy(seen.mean), to_numpy(seen.squared_deviations),
                        to_numpy(seen.action_low), to_numpy(seen.action_high));
}

py::tuple statistics(const Buffer& buffer) {
  return to_tuple(released([&] { return buffer.statistics(); }));
}

// Numbers and arrays, in tuples and lists, for `restore`.
py::tuple state(Buffer& buffer) {
  Buffer::State state = released([&] { return buffer.state(); });
  const SameStepDetector::Evidence& seen = state.unfinished.evidence;
  py::list episodes, endings;
  for (auto& [env_id, open] : state.unfinished.open) {
    episodes.append(py::make_tuple(env_id, to_numpy(std::move(open.frames)),
                                   to_numpy(std::move(open.actions)),
                                   to_numpy(std::move(open.rewards))));
  }
  for (const auto& [env_id, ending] : seen.endings) {
    endings.append(py::make_tuple(env_id, to_numpy(ending.final), to_numpy(ending.largest_change),
                                  ending.last_change, ending.jumped, ending.jumped_to_start));
  }
  const py::tuple evidence =
      py::make_tuple(endings, to_numpy(seen.start), seen.examined, seen.resets, seen.small_resets,
                     seen.all_ended_at_start);
  return py::make_tuple(to_tuple(state.statistics), episodes, evidence, state.next_seed,
                        state.spawned);
}

using SavedOpen = std::tuple<int64_t, py::array, py::array, py::array>;
using SavedEnding = std::tuple<int64_t, py::array, py::array, float, bool, bool>;
using SavedEvidence =
    std::tuple<std::vector<SavedEnding>, py::array, int64_t, int64_t, int64_t, bool>;

void restore(Buffer& buffer, const py::tuple& statistics, const std::vector<SavedOpen>& episodes,
             const SavedEvidence& evidence, uint64_t next_seed, uint64_t spawned) {
  const auto& [endings, start, examined, resets, small_resets, all_ended_at_start] = evidence;
  OpenEpisodes::State unfinished{
      {}, {{}, snapshot<float>(start), examined, resets, small_resets, all_ended_at_start}};
  for (const auto& [env_id, frames, actions, rewards] : episodes) {
    unfinished.open[env_id] = {snapshot<std::byte>(frames), snapshot<std::byte>(actions),
                               snapshot<float>(rewards)};
  }
  for (const auto& [env_id, final, largest, last, jumped, jumped_to_start] : endings) {
    unfinished.evidence.endings[env_id] = {snapshot<float>(final), snapshot<float>(largest), last,
                                           jumped, jumped_to_start};
  }
  Buffer::State state{statistics_in(statistics, buffer.layout()), std::move(unfinished), next_seed,
                      spawned};
  without_gil([&] { buffer.restore(std::move(state)); });
}

py::tuple normalization(const Buffer& buffer) {
  const Normalization used = released([&] { return buffer.normalization(); });
  return py::make_tuple(to_numpy(used.mean), to_numpy(used.std), used.return_scale);
}

void freeze(Buffer& buffer, const py::array& mean, const py::array& deviation, double scale) {
  const Normalization frozen{snapshot<float>(mean), snapshot<float>(deviation), scale};
  without_gil([&] { buffer.freeze(frozen); });
}

Hindsight make_hindsight(const std::string& strategy, double probability, int64_t achieved_column,
                         int64_t desired_column, int64_t goal_size, const std::string& reward,
                         double tolerance, bool ends_episode) {
  return {choose<GoalStrategy>("strategy", strategy, {"final", "future", "episode"}),
          probability,
          achieved_column,
          desired_column,
          goal_size,
          choose<GoalReward>("reward", reward, {"sparse", "success", "dense", "caller"}),
          tolerance,
          ends_episode};
}

Request make_request(int64_t batch_size, int64_t context, bool transitions, bool by_length,
                     const std::string& anchor, bool pad_left, bool normalize, int64_t max_horizon,
                     std::optional<Hindsight> hindsight) {
  const Anchor placed = choose<Anchor>("anchor", anchor, {"start", "end", "full"});
  return {batch_size, context,   transitions, by_length, placed,
          pad_left,   normalize, max_horizon, hindsight};
}

Layout make_layout(int64_t frame_size, int64_t frame_stack, bool images, int64_t action_size,
                   const std::vector<std::pair<int32_t, int32_t>>& choices,
                   const std::vector<std::pair<int64_t, int64_t>>& pixels) {
  Layout layout{frame_size, frame_stack, images, action_size};
  for (const auto& [lowest, highest] : choices) layout.choices.push_back({lowest, highest});
  for (const auto& [first, count] : pixels) layout.pixels.push_back({first, count});
  return layout;
}

void translate_system_errors(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    py::set_error(PyExc_OSError, error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_buffer, module) {
  py::register_local_exception_translator(translate_system_errors);
  module.attr("MAX_STEPS") = kMaxSteps;
  module.attr("MAX_SLOTS") = kMaxSlots;
  module.attr("TERMINATED") = static_cast<int>(kTerminated);
  module.attr("HAS_FINAL") = static_cast<int>(kHasFinal);

  sealed<Layout>(module, "Layout")
      .def_static("create", &make_layout, "frame_size"_a, "frame_stack"_a, "images"_a,
                  "action_size"_a, "choices"_a, "pixels"_a);
  sealed<Hindsight>(module, "Hindsight")
      .def_static("create", &make_hindsight, "strategy"_a, "probability"_a, "achieved_column"_a,
                  "desired_column"_a, "goal_size"_a, "reward"_a, "tolerance"_a, "ends_episode"_a);
  sealed<Request>(module, "Request")
      .def_static("create", &make_request, "batch_size"_a, "context"_a, "transitions"_a,
                  "by_length"_a, "anchor"_a, "pad_left"_a, "normalize"_a, "max_horizon"_a,
                  "hindsight"_a);

  sealed<Buffer>(module, "Buffer")
      .def_static("create",
                  [](const Layout& layout, int64_t capacity, int64_t max_episodes, uint64_t seed) {
                    return std::make_unique<Buffer>(layout, capacity, max_episodes, seed);
                  })
      .def("add", &add)
      .def("start_episodes", &start_episodes)
      .def("add_steps", &add_steps)
      .def("truncate_open_episodes",
           [](Buffer& buffer) { without_gil([&] { buffer.truncate_open_episodes(); }); })
      .def("load", &load)
      .def("state", &state)
      .def("restore", &restore)
      .def("set_return_rule",
           [](Buffer& buffer, double discount, bool delayed) {
             without_gil([&] { buffer.set_return_rule({discount, delayed}); });
           })
      .def("freeze", &freeze)
      .def("sample", &fill_batch, "request"_a, "seed"_a, "arrays"_a, "reward_function"_a,
           "steps"_a = py::none())
      .def("copy", &copy)
      .def("episode_table", &episode_table)
      .def("statistics", &statistics)
      .def("normalization", &normalization)
      // These keep the GIL. No holder of the buffer's lock waits for it, so there is no deadlock.
      .def("steps", [](const Buffer& buffer) { return buffer.steps(); })
      .def("episode_count", [](const Buffer& buffer) { return buffer.episode_count(); })
      .def("spawn_seed", &Buffer::spawn_seed)
      .def("next_seed", [](const Buffer& buffer) { return buffer.next_seed(); });
}

}  // namespace fastdt::buffer
