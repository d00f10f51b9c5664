// Each environment's recent steps, from which another engine can take over its episode.
//
// One thread appends, and never waits. Others may read meanwhile: they copy a step, and then check
// that the writer has not come round to it. An environment's steps are numbered from 0, across
// episodes.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "engine/units.h"
#include "program/arena.h"

namespace fastdt {

class History {
 public:
  using Buffer = std::vector<std::byte>;
  struct Range {
    std::int64_t first, end;
  };

  History(const EpisodeRules& rules, int num_envs);

  void append(int env, const RawStep& step);

  // The last `n_steps` of the newest episode, or as many as there are.
  Range newest(int env, int n_steps) const;
  // Memory for read().
  Buffer buffer() const { return Buffer(record_words_ * sizeof(Word)); }
  // The result points into `buffer`. There is none if the step has been overwritten.
  std::optional<RawStep> read(int env, std::int64_t index, Buffer& buffer) const;

  // A step as read() left it in the buffer, and the reverse, which checks what it is given.
  Bytes bytes_of(const Buffer& buffer) const;
  RawStep step_from(Bytes bytes, Buffer& buffer) const;

  const int n_kept;  // steps of each environment

 private:
  using Word = std::uint64_t;
  struct Header {
    std::int64_t timestep;
    std::int32_t horizon;
    std::uint32_t value_type;  // an index into Observation
    double target, return_to_go, reward;
  };
  struct Cursor {
    std::atomic<std::int64_t> end = 0, episode_start = 0;
  };

  Word* record(int env, std::int64_t index) const;
  std::size_t record_bytes(const Buffer& buffer) const;
  RawStep view(const Buffer& buffer) const;

  // A record is a header, the last action, and the observation in the type that it came in.
  const std::size_t n_values_, observation_offset_, record_words_;
  LazyMemory records_;  // [n_kept + 1][num_envs], so that a batch in lockstep writes one stretch
  std::vector<Cursor> cursors_;
};

}  // namespace fastdt
