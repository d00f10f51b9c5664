// An engine's team, from call to call: who has the engine, and whether to work between calls.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "engine/program.h"
#include "engine/team.h"

namespace fastdt {

// Weights that one core reads before another could wake up and help.
inline constexpr std::size_t kBytesWorthHelp = 4 << 20;
// With this many rows for each thread, splitting the rows beats splitting each op.
inline constexpr int kRowsWorthOwnRead = 24;

class Crew {
 public:
  // `n_threads` work on a call, the caller included. With `background`, a worker runs `job`.
  Crew(int n_threads, bool background, const Program& program, std::function<void(int member)> job);
  ~Crew();

  // Makes the caller the only thread that touches the engine.
  void take_over();
  // As take_over(), for a call of the user's loop.
  void begin_call();
  void end_call(bool has_job);

  // For the job: has prepare(n) take its `n_tokens` in order, n at a time. Those that the pause has
  // no time for are left to the call, where they share one pass with the new ones.
  void within_pause(std::int64_t n_tokens, const std::function<void(std::int64_t n)>& prepare);

  Team& team() const { return *team_; }
  int n_members() const { return n_workers_ + 1; }

  const int n_threads;

 private:
  void start_team();

  const std::span<const Block> weights_;
  const int n_workers_;
  const bool background_, rallies_;
  const Clock::duration worth_preparing_;
  const std::function<void(int)> job_;
  Clock::time_point last_return_{};
  std::array<Clock::duration, 3> pauses_{};  // the latest is last
  int n_short_pauses_ = 0;
  Clock::time_point next_call_{};      // at the soonest
  Clock::duration time_per_token_{1};  // in the job
  int forks_seen_ = 0;
  std::unique_ptr<Team> team_;
};

}  // namespace fastdt
