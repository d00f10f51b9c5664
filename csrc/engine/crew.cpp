#include "engine/crew.h"

#include <algorithm>
#include <stdexcept>

namespace fastdt {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kTightLoop = 4;  // short pauses in a row
constexpr std::int64_t kFewestPrepared = simd::kTileRows;
constexpr std::chrono::microseconds kBriefPause{500};
constexpr std::chrono::microseconds kOverdue{100};  // this pause is then not of the usual kind

int checked(int n_threads) {
  if (n_threads < 1 || n_threads > kMaxThreads) {
    throw std::invalid_argument("threads must be between 1 and 1,024");
  }
  return n_threads;
}

}  // namespace

Crew::Crew(int n_threads, bool background, const Program& program, std::function<void(int)> job)
    : n_threads(checked(n_threads)),
      weights_(program.weights()),
      n_workers_(std::max<int>(n_threads - 1, background)),
      background_(background),
      rallies_(n_threads > 1 && program.weight_bytes() > kBytesWorthHelp),
      // Preparing costs a wake-up and a second read of the weights. In a loop that leaves less
      // time than that between calls, one pass over the whole window is sooner.
      worth_preparing_(std::chrono::nanoseconds(40'000 + program.weight_bytes() / 50)),
      job_(std::move(job)) {
  start_team();
}

Crew::~Crew() {
  if (forks_seen_ != fork_count()) static_cast<void>(team_.release());  // see take_over()
  // Before team_ goes, since the job uses it.
  if (team_) team_->recall(/*help=*/false);
}

void Crew::start_team() {
  team_ = std::make_unique<Team>(n_workers_, job_, weights_);
  forks_seen_ = fork_count();
}

void Crew::take_over() {
  if (forks_seen_ != fork_count()) {
    // The old team's threads stayed in the parent, and may hold its lock: it cannot be destroyed.
    // A rebuild that they left half done is not marked as prepared, so it is simply done again.
    static_cast<void>(team_.release());
    start_team();
  }
  team_->recall(/*help=*/n_threads > 1);
}

void Crew::begin_call() {
  pauses_ = {pauses_[1], pauses_[2], Clock::now() - last_return_};
  n_short_pauses_ = pauses_[2] < worth_preparing_ ? std::min(n_short_pauses_ + 1, kTightLoop) : 0;
  take_over();
  team_->keep_apart();
}

void Crew::end_call(bool has_job) {
  auto sorted = pauses_;
  std::ranges::sort(sorted);
  const auto [shortest, usual, longest] = sorted;  // one late call must not spoil the next
  next_call_ = Clock::now() + shortest;
  if (has_job && background_ && n_short_pauses_ < kTightLoop) team_->post(usual, rallies_);
  last_return_ = Clock::now();
}

void Crew::within_pause(std::int64_t n_tokens, const std::function<void(std::int64_t)>& prepare) {
  // A long job gains little, and a worker that stays awake for long loses its core to PyTorch's.
  const bool brief = !rallies_ && next_call_ - Clock::now() < kBriefPause;
  if (n_threads == 1 || !brief) return prepare(n_tokens);
  const auto n_in_time = [&]() -> std::int64_t {
    return (next_call_ - Clock::now()) / time_per_token_;
  };
  // Some are always prepared, so that a slow measurement is not the last.
  for (auto n = std::max(n_in_time(), kFewestPrepared); n >= kFewestPrepared; n = n_in_time()) {
    n = std::min(n, n_tokens);
    if (n == 0 || team_->recalled()) return;
    const Clock::time_point start = Clock::now();
    prepare(n);
    time_per_token_ = (Clock::now() - start) / n + Clock::duration(1);
    n_tokens -= n;
  }
  if (n_tokens > 0 && !team_->recalled_by(next_call_ + kOverdue)) prepare(n_tokens);
}

}  // namespace fastdt
