// The trajectory buffer: a ring, its open episodes and its statistics, for any number of threads.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "buffer/mapped_file.h"
#include "buffer/open_episodes.h"
#include "buffer/sample.h"

namespace fastdt::buffer {

// Every method checks its input, and changes nothing if it refuses it. A fork waits for the
// calls in progress, so the child gets a consistent buffer, with a random stream of its own.
class Buffer {
 public:
  // What a copy cannot work out from the finished episodes.
  struct State {
    Statistics statistics;  // which include the episodes that have been dropped
    OpenEpisodes::State unfinished;
    uint64_t next_seed, spawned;
  };

  Buffer(const Layout& layout, int64_t capacity, int64_t max_episodes, uint64_t seed);
  ~Buffer();

  // Messages count episodes from `first_number`.
  void add(const PackedEpisodes& episodes, int64_t first_number);
  void start_episodes(std::span<const int64_t> env_ids, std::span<const std::byte> observations);
  void add_steps(const EnvSteps& steps);
  void truncate_open_episodes();
  void load(const PackedEpisodes& table, const StepFiles& files, const Statistics& statistics);

  State state();
  void restore(State state);

  void set_return_rule(const ReturnRule& rule);
  // From now on sampling uses this rather than the running statistics.
  void freeze(const Normalization& normalization);

  // Without a seed, uses the next one from the buffer's own random stream.
  PendingRewards sample(const Request& request, std::optional<uint64_t> seed, const Batch& batch);

  const Layout& layout() const { return ring_.layout(); }
  uint64_t next_seed() const { return next_seed_; }
  // Returns a seed for a copy of the buffer in another process. It differs at each call, and does
  // not advance this buffer's stream.
  uint64_t spawn_seed();
  int64_t steps() const;
  int64_t episode_count() const;
  std::vector<Episode> episodes() const;
  OwnedEpisodes copy(std::span<const int64_t> indices) const;
  Statistics statistics() const;
  Normalization normalization() const;

 private:
  // A waiting writer holds the turnstile, so that overlapping samplers cannot starve it.
  std::shared_lock<std::shared_mutex> reading() const;
  std::unique_lock<std::shared_mutex> writing();
  void set_statistics(Statistics statistics);
  // Runs `work`, which reads or writes the ring's steps.
  template <typename Work>
  void with_steps(Work work) const {
    file_ ? file_->access(work) : work();
  }

  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();

  mutable std::mutex turnstile_;
  mutable std::shared_mutex mutex_;  // guards the next five members
  Ring ring_;
  std::optional<MappedFile> file_;
  Statistics statistics_;
  Normalizer normalizer_;
  bool frozen_ = false;

  // This guards `open_`, and is locked before `mutex_`. It is separate so that a step that ends no
  // episode never waits for a sampler.
  std::mutex open_mutex_;
  OpenEpisodes open_;
  std::atomic<uint64_t> next_seed_;
  std::atomic<uint64_t> spawned_ = 0;
  uint64_t child_seed_ = 0;  // for the fork in progress
};

}  // namespace fastdt::buffer
