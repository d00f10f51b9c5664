// The unfinished episodes of many environments, whose steps arrive interleaved.
#pragma once

#include <functional>
#include <map>

#include "buffer/autoreset.h"

namespace fastdt::buffer {

// One row for each environment that moved: what it returned, and the action that led there.
struct EnvSteps {
  std::span<const int64_t> env_ids;
  std::span<const std::byte> observations, actions;
  std::span<const float> rewards;
  std::span<const uint8_t> terminated, truncated;
  Autoreset autoreset = Autoreset::kUnstated;
};

// Not thread-safe. Each call checks all its rows before it changes anything.
class OpenEpisodes {
 public:
  using Sink = std::function<void(const PackedEpisodes&)>;

  struct Open {
    std::vector<std::byte> frames;  // the whole first observation, then a frame a step
    std::vector<std::byte> actions;
    std::vector<float> rewards;
  };

  struct State {
    std::map<int64_t, Open> open;  // by environment
    SameStepDetector::Evidence evidence;
  };

  OpenEpisodes(const Layout& layout, int64_t max_length, Sink on_close)
      : layout_(layout),
        max_length_(max_length),
        on_close_(std::move(on_close)),
        detector_(layout) {}

  // Begins episodes, truncating any that these environments had open.
  void start(std::span<const int64_t> env_ids, std::span<const std::byte> observations);
  // The row of an environment with no open episode is its reset: only the observation counts.
  // With same-step resets, the observation of a row that ends an episode begins the next one.
  void add(const EnvSteps& steps);
  void truncate_all();

  State state() const { return {open_, detector_.evidence()}; }
  void restore(State state);

 private:
  void check_observations(std::span<const int64_t> env_ids,
                          std::span<const std::byte> observations) const;
  void check_reset(const EnvSteps& steps, int64_t row) const;
  void check_step(const EnvSteps& steps, int64_t row) const;
  void begin(int64_t env_id, const std::byte* observation);
  void close(int64_t env_id, uint8_t flags);

  Layout layout_;
  int64_t max_length_;
  Sink on_close_;
  std::map<int64_t, Open> open_;
  SameStepDetector detector_;
};

}  // namespace fastdt::buffer
