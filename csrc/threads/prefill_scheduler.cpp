#include "threads/prefill_scheduler.h"

#include <algorithm>
#include <stdexcept>

#include "simd/kernels.h"
#include "threads/fork.h"

namespace fastdt {
namespace {

constexpr int kMaxThreads = 1024;
// Prefilling stops after this many short pauses in a row, and resumes after one longer pause.
constexpr int kMaxShortPauses = 4;
// Only a pause shorter than this has its prefill split into chunks.
constexpr std::chrono::microseconds kMaxPauseForChunks{500};
constexpr std::int64_t kMinChunkTokens = simd::kTileRows;
// If the next call is this much later than expected, the pause is probably a long one.
constexpr std::chrono::microseconds kOverdue{100};

int checked(int n_threads) {
  if (n_threads < 1 || n_threads > kMaxThreads) {
    throw std::invalid_argument("threads must be between 1 and 1,024");
  }
  return n_threads;
}

}  // namespace

PrefillScheduler::PrefillScheduler(int n_threads, Background background,
                                   std::span<const Block> blocks, std::size_t weight_bytes,
                                   std::function<void(int)> prefill)
    : n_threads(checked(n_threads)),
      blocks_(blocks),
      background_(background),
      n_workers_(std::max<int>(n_threads - 1, background != Background::kNone && prefill)),
      wake_before_call_(n_threads > 1 && weight_bytes > kLargeModelBytes),
      // A prefill costs a wake-up (40 us) and a second read of the weights (at 50 bytes a
      // nanosecond). If the pauses are shorter than that, one pass over the whole window is faster.
      min_useful_pause_(std::chrono::nanoseconds(40'000 + weight_bytes / 50)),
      prefill_(std::move(prefill)) {
  start_pool();
}

PrefillScheduler::~PrefillScheduler() {
  if (fork_count_at_start_ != fork_count()) abandon_pool();
  // A running prefill uses pool_, so it must end before that member is destroyed.
  if (pool_) pool_->cancel_job(/*run_tasks=*/false);
}

void PrefillScheduler::start_pool() {
  pool_ = std::make_unique<ThreadPool>(n_workers_, prefill_, blocks_, busy_waits());
  if (background_ != Background::kNone)
    warmer_ = std::make_unique<CacheWarmer>(blocks_, busy_waits());
  fork_count_at_start_ = fork_count();
}

// The child of a fork cannot destroy the pool: its workers exist only in the parent, and one of
// them may have held its lock. So the pool is leaked.
void PrefillScheduler::abandon_pool() {
  static_cast<void>(pool_.release());
  static_cast<void>(warmer_.release());
}

bool PrefillScheduler::cancel_prefill() {
  if (fork_count_at_start_ != fork_count()) {
    // A prefill that the fork interrupted was never marked as done, so the engine repeats it.
    abandon_pool();
    start_pool();
  }
  return pool_->cancel_job(/*run_tasks=*/n_threads > 1);
}

void PrefillScheduler::stop_busy_waiting() {
  pool_->stop_busy_waiting();
  if (warmer_) warmer_->stop_busy_waiting();
}

bool PrefillScheduler::begin_call() {
  pauses_ = {pauses_[1], pauses_[2], Clock::now() - last_call_end_};
  const bool is_short = pauses_[2] < min_useful_pause_;
  n_short_pauses_ = is_short ? std::min(n_short_pauses_ + 1, kMaxShortPauses) : 0;
  const bool waited = cancel_prefill();
  if (warmer_) warmer_->begin_call();
  pool_->avoid_callers_core();
  return waited;
}

void PrefillScheduler::end_call(bool needs_prefill) {
  // The median predicts the next pause, so that a single late call does not move the prediction.
  auto sorted = pauses_;
  std::ranges::sort(sorted);
  const auto [shortest, median, longest] = sorted;
  const Clock::time_point now = Clock::now();
  earliest_next_call_ = now + shortest;
  if (warmer_) warmer_->expect_call(now, median);
  if (needs_prefill && background_ != Background::kNone && n_short_pauses_ < kMaxShortPauses) {
    pool_->submit_job(median, wake_before_call_);
  }
  last_call_end_ = Clock::now();
}

void PrefillScheduler::prefill_within_pause(std::int64_t n_tokens,
                                            const std::function<void(std::int64_t)>& prefill_next) {
  // Chunks gain little with a large model or a long pause. They would also keep the worker awake
  // for so long that it would lose its core to PyTorch's threads.
  const bool in_chunks =
      !wake_before_call_ && earliest_next_call_ - Clock::now() < kMaxPauseForChunks;
  if (n_threads == 1 || !in_chunks) return prefill_next(n_tokens);
  const auto n_that_fit = [&]() -> std::int64_t {
    return (earliest_next_call_ - Clock::now()) / prefill_time_per_token_;
  };
  // One chunk always runs. Otherwise a single slow measurement would never be corrected.
  for (auto n = std::max(n_that_fit(), kMinChunkTokens); n >= kMinChunkTokens; n = n_that_fit()) {
    n = std::min(n, n_tokens);
    if (n == 0 || pool_->cancel_requested()) return;
    const Clock::time_point start = Clock::now();
    prefill_next(n);
    prefill_time_per_token_ = (Clock::now() - start) / n + Clock::duration(1);  // never 0
    n_tokens -= n;
  }
  // If the call does not come when it was expected, there is time for the rest after all.
  if (n_tokens > 0 && !pool_->wait_for_cancel(earliest_next_call_ + kOverdue)) {
    prefill_next(n_tokens);
  }
}

}  // namespace fastdt
