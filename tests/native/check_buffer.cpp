// Drives the C++ buffer from several threads with random calls, for the sanitizers to watch.
// Every array has exactly the size that the buffer may touch, so an overrun is caught.
#include <thread>

#include "buffer/buffer.h"
#include "buffer/random.h"
#include "check.h"

namespace {

using namespace fastdt::buffer;

constexpr int64_t kLongest = 9;  // steps in an episode
std::atomic<int64_t> rows_checked = 0;

template <typename Call>
void expect_refusal(Call call, const char* what) {
  try {
    call();
  } catch (const std::invalid_argument&) {
    return;
  }
  expect_true(false, what);
}

// Every value of the frame of step t is t, and every reward is 1.
void append_frames(const Layout& layout, int64_t first, int64_t count, std::vector<std::byte>& to) {
  for (int64_t step = first; step < first + count; ++step) {
    const float value = std::max<int64_t>(step, 0);
    for (int64_t i = 0; i < layout.floats(); ++i) {
      append(to, reinterpret_cast<const std::byte*>(&value), sizeof value);
    }
    to.insert(to.end(), layout.frame_bytes() - 4 * layout.floats(), static_cast<std::byte>(value));
  }
}

OwnedEpisodes make_episodes(const Layout& layout, Random& random) {
  OwnedEpisodes made;
  for (int64_t count = 1 + random.below(4); count > 0; --count) {
    const int64_t length = 1 + random.below(kLongest);
    made.lengths.push_back(length);
    made.flags.push_back(random.below(2) | (length == 1 || random.chance(0.5) ? kHasFinal : 0));
    append_frames(layout, 1 - layout.frame_stack, layout.frame_stack - 1, made.edges);
    append_frames(layout, length, 1, made.edges);
    append_frames(layout, 0, length, made.frames);
    made.actions.resize(made.actions.size() + length * layout.action_bytes());
    made.rewards.resize(made.rewards.size() + length, 1);
  }
  return made;
}

void add_episodes(Buffer& buffer, Random& random) {
  OwnedEpisodes made = make_episodes(buffer.layout(), random);
  buffer.add(made.view(), 0);
  made.lengths.back() += random.chance(0.5) ? 1 : -kLongest;
  expect_refusal([&] { buffer.add(made.view(), 0); }, "wrong lengths are refused");
}

void stream_episode(Buffer& buffer, Random& random, int64_t env_id) {
  const Layout& layout = buffer.layout();
  const std::vector<std::byte> action(layout.action_bytes());
  const float reward = 1;
  for (int64_t step = 0, length = random.below(kLongest); step <= length; ++step) {
    std::vector<std::byte> observation;
    append_frames(layout, step + 1 - layout.frame_stack, layout.frame_stack, observation);
    const uint8_t terminated = step == length && random.chance(0.5), truncated = 0;
    if (step == 0) {
      buffer.start_episodes({&env_id, 1}, observation);
    } else {
      buffer.add_steps(
          {{&env_id, 1}, observation, action, {&reward, 1}, {&terminated, 1}, {&truncated, 1}});
    }
  }
}

Request make_request(const Layout& layout, Random& random) {
  Request request{.batch_size = 1 + random.below(8), .transitions = random.chance(0.3)};
  request.context = request.transitions ? 1 : 1 + random.below(kLongest + 2);
  request.by_length = random.chance(0.5);
  request.anchor = static_cast<Anchor>(random.below(3));
  request.pad_left = random.chance(0.5);
  request.normalize = random.chance(0.5);
  request.max_horizon = random.below(3);
  if (!layout.images && random.chance(0.5)) {
    request.hindsight = {static_cast<GoalStrategy>(random.below(3)),
                         0.7,
                         1,
                         3,
                         2,
                         static_cast<GoalReward>(random.below(4)),
                         1.5,
                         random.chance(0.5)};
  }
  return request;
}

void sample_and_check(Buffer& buffer, Random& random) {
  const Layout& layout = buffer.layout();
  Request request = make_request(layout, random);
  const int64_t slots = request.slots(), steps = request.transitions ? slots : 0;
  const bool raw_images = layout.images && !request.normalize;
  const int64_t width = layout.observation_size() * (raw_images ? 1 : 4);
  std::vector<std::byte> observations(slots * width), next(steps * width);
  std::vector<std::byte> actions(slots * layout.action_bytes() * (layout.discrete() ? 2 : 1));
  std::vector<float> rewards(slots), returns(slots - steps);
  std::vector<int64_t> horizons(slots), timesteps(slots - steps);
  std::vector<uint8_t> mask(slots - steps), terminated(steps), truncated(steps);
  const Batch batch{observations, actions, rewards, horizons,   returns,
                    timesteps,    mask,    next,    terminated, truncated};

  const PendingRewards pending = buffer.sample(request, std::nullopt, batch);
  if (pending.steps > 0) pending.finish(std::vector<float>(pending.steps, -1), batch);
  for (int64_t slot = 0; slot < std::ssize(mask); ++slot) {
    if (!mask[slot] || request.normalize || request.hindsight || request.max_horizon) continue;
    const std::byte* newest = &observations[(slot + 1) * width - width / layout.frame_stack];
    const float shown = raw_images ? int(*newest) : *reinterpret_cast<const float*>(newest);
    expect_true(shown == timesteps[slot], "an observation belongs to its timestep");
    expect_true(returns[slot] == horizons[slot], "a return-to-go counts the steps left");
    ++rows_checked;
  }
  ++request.batch_size;
  expect_refusal([&] { buffer.sample(request, 0, batch); }, "a small batch is refused");
}

void read_and_reset(Buffer& buffer) {
  const int64_t oldest = 0;
  const OwnedEpisodes copied = buffer.copy({&oldest, 1});
  check_episodes(buffer.layout(), copied.view(), kLongest, 0);
  expect_true(buffer.steps() > 0 && !buffer.episodes().empty(), "a full ring is never empty");
  buffer.statistics().check(buffer.layout());
  buffer.set_return_rule({});
}

void load_from_file(Buffer& buffer, Random& random, bool map) {
  const OwnedEpisodes saved = make_episodes(buffer.layout(), random);
  std::FILE* file = std::tmpfile();
  const auto write = [&](auto values) {
    const FileRange range{fileno(file), std::ftell(file), map};
    std::fwrite(values.data(), sizeof values[0], values.size(), file);
    return range;
  };
  const FileRange rewards = write(saved.rewards), actions = write(saved.actions);
  const StepFiles files{write(saved.frames), actions, rewards};
  std::fflush(file);
  buffer.load(saved.view(), files, Statistics(buffer.layout(), saved.view()));
  std::fclose(file);
}

void stress(const Layout& layout, uint64_t seed) {
  Random setup(seed);
  Buffer buffer(layout, 4 * kLongest + setup.below(30), 4 + setup.below(20), seed);
  load_from_file(buffer, setup, seed % 2);
  std::vector<std::thread> threads;
  for (int64_t id = 0; id < 4; ++id) {
    threads.emplace_back([&, id] {
      Random random(seed * 4 + id);
      for (int call = 0; call < 400; ++call) {
        const int64_t choice = random.below(8);
        if (choice == 0) add_episodes(buffer, random);
        if (choice == 1) stream_episode(buffer, random, id);
        if (choice == 2) read_and_reset(buffer);
        if (choice > 2) sample_and_check(buffer, random);
        if (call == 350) buffer.freeze(buffer.normalization());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  buffer.truncate_open_episodes();
}

}  // namespace

void check_buffer() {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    stress({.frame_size = 5, .frame_stack = 1, .images = false, .action_size = 3}, seed);
    stress(
        {.frame_size = 7, .frame_stack = 4, .images = true, .action_size = 1, .choices = {{0, 1}}},
        seed);
    stress({.frame_size = 3, .frame_stack = 1, .images = true, .action_size = 1}, seed);
    stress({.frame_size = 17,
            .frame_stack = 1,
            .images = false,
            .action_size = 2,
            .choices = {{-1, 1}, {0, 4}},
            .pixels = {{0, 1}, {5, 9}}},
           seed);
  }
  expect_true(rows_checked > 1000, "sampled values were checked");
  std::puts("the buffer agrees");
}
