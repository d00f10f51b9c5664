#include "engine/window_engine.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/engine.h"

namespace fastdt {
namespace {

bool all_usable(std::span<const float> values) {
  // Counting has no early exit, so the loop vectorises.
  return std::ranges::count_if(values, usable<float>) == std::ssize(values);
}

std::unique_ptr<const Program> checked(std::unique_ptr<const Program> program,
                                       std::span<const Columns> inputs) {
  const auto fits = [&](Columns columns) {
    return columns.offset >= 0 && columns.width >= 1 &&
           columns.width <= program->n_inputs - columns.offset;
  };
  const auto uses_cache = [](const Op& op) {
    return std::holds_alternative<Append>(op) || std::holds_alternative<Attend>(op);
  };
  if (program->sliding || !program->padding.empty() ||
      std::ranges::any_of(program->token.ops, uses_cache) ||
      inputs.size() != program->tokens.size() || !std::ranges::all_of(inputs, fits)) {
    throw std::invalid_argument("this program cannot run on whole windows");
  }
  return program;
}

// A pass has spare rows, because it takes the whole of a group of tokens that see each other.
int pass_rows(const Program& program) {
  int largest = 1;
  for (int slot = 0; slot < program.n_slots(); slot = program.group_end(slot)) {
    largest = std::max(largest, program.group_end(slot) - slot);
  }
  return kPassRows + largest - 1;
}

}  // namespace

WindowEngine::Pass::Pass(const Program& program, int encode_rows)
    : Matrices(program, encode_rows, pass_rows(program), pass_rows(program)) {
  // A worker must not throw, so it must not have to allocate.
  for (auto* list : {&segments, &read}) list->reserve(pass_rows(program));
}

WindowEngine::WindowEngine(std::unique_ptr<const Program> program, std::vector<Columns> inputs,
                           int n_threads)
    : program_(checked(std::move(program), inputs)),
      per_step_(program_->tokens_per_step()),
      group_size_(largest_group(*program_)),
      phases_(1),
      inputs_(std::move(inputs)),
      changed_(per_step_),
      scheduler_(n_threads, Background::kSleep, program_->weights(), program_->weight_bytes(),
                 [this](int thread) {
                   scheduler_.prefill_within_pause(n_uncached(),
                                                   [&](std::int64_t n) { prefill(thread, n); });
                 }) {
  for (const Op& op : program_->window.ops) {
    phases_.back().ops.push_back(op);
    if (std::holds_alternative<Append>(op)) phases_.emplace_back();
  }
  for (int i = 0; i < n_threads; ++i) {
    passes_.push_back(std::make_unique<Pass>(*program_, i == 0 ? group_size_ : 0));
  }
}

// Forgets everything, and makes room for `n_rows`.
void WindowEngine::reallocate(int n_rows) {
  const std::size_t context = program_->context;
  kv_cache_.emplace(*program_, n_rows, /*reserved_steps=*/0);
  timesteps_.assign(n_rows * context, 0);
  outputs_ = std::make_unique<float[]>(n_rows * context * per_step_ * program_->outputs.width);
  windows_.clear();
  for (int row = 0; row < n_rows; ++row) {
    windows_.emplace_back(*program_, std::span(timesteps_).subspan(row * context, context));
  }
  while (std::ssize(scratch_) < scheduler_.pool_size()) {
    scratch_.push_back(std::make_unique<OpScratch>(*program_, *kv_cache_));
  }
}

float* WindowEngine::output(int row, int token) const {
  const std::ptrdiff_t n_tokens = program_->context * per_step_;
  return &outputs_[(row * n_tokens + token) * program_->outputs.width];
}

std::int64_t WindowEngine::n_uncached() const {
  std::int64_t count = 0;
  for (const CachedWindow& window : std::span(windows_).first(n_rows_)) {
    count += window.n_tokens() - window.n_cached;
  }
  return count;
}

template <typename Work>
void WindowEngine::with_runner(int owner, const Work& work) {
  // Fewer rows than this cannot be split into two passes.
  constexpr int kMinRowsForPool = 2 * simd::kTileRows;
  const bool use_pool = scheduler_.n_threads > 1 && (n_uncached() >= kMinRowsForPool ||
                                                     program_->weight_bytes() > kLargeModelBytes);
  ThreadPool* pool = use_pool ? &scheduler_.pool() : nullptr;
  if (pool) pool->wake_workers();
  work(Runner{*program_, *kv_cache_, scratch_, pool, owner, timesteps_.data()});
  if (pool) pool->allow_sleep();
}

bool WindowEngine::run(Windows windows, const std::function<void(int)>& read) {
  const auto fits = [&](const auto& given) {
    return !given.empty() && std::ssize(given) <= program_->n_slots();
  };
  if (windows.empty() || !std::ranges::all_of(windows, fits)) return false;
  scheduler_.begin_call();
  const bool can_reuse = std::exchange(last_call_finished_, false);
  n_rows_ = windows.size();
  if (!can_reuse || n_rows_ > std::ssize(windows_)) reallocate(n_rows_);

  for (auto& places : changed_) places.clear();
  for (int row = 0; row < n_rows_; ++row) {
    changed_in_row_.clear();
    windows_[row].update(windows[row], changed_in_row_);
    for (const int index : changed_in_row_) {
      const CachedWindow::Token& token = windows_[row].token(index);
      if (!all_usable(token.input)) return false;
      changed_[token.kind].push_back({row, index});
    }
  }

  n_computed_ += n_uncached();
  with_runner(0, [&](const Runner& runner) {
    embed_changed(runner);
    extend(runner, n_uncached());
  });
  if (!outputs_are_usable(windows)) return false;
  for (int row = 0; row < n_rows_; ++row) {
    read(row);
    windows_[row].predict_next();
  }
  last_call_finished_ = true;
  scheduler_.end_call(n_uncached() > 0);
  return true;
}

void WindowEngine::prepare() {
  scheduler_.cancel_prefill();
  if (last_call_finished_) prefill(0, n_uncached());
}

void WindowEngine::prefill(int thread, std::int64_t n_tokens) {
  with_runner(thread, [&](const Runner& runner) { extend(runner, n_tokens); });
}

// Embeds the tokens whose inputs changed. The encode stage handles each kind of token
// independently, so tokens from different steps can share a row.
void WindowEngine::embed_changed(const Runner& runner) {
  const Program& program = *program_;
  Pass& pass = *passes_[0];
  const std::size_t most =
      std::ranges::max_element(changed_, {}, &std::vector<TokenIndex>::size)->size();
  for (std::size_t first = 0; first < most; first += group_size_) {
    const std::size_t end = std::min(most, first + group_size_);
    const auto for_each_token = [&](const auto& work) {
      for (int kind = 0, n_done = 0; kind < per_step_; ++kind) {
        for (std::size_t i = first; i < std::min(end, changed_[kind].size()); ++i) {
          const TokenIndex place = changed_[kind][i];
          work(place, windows_[place.row].token(place.token), pass.encode[i - first], kind,
               n_done++);
        }
      }
    };
    for_each_token([&](TokenIndex, const CachedWindow::Token& token, float* encoded, int kind,
                       int) { std::ranges::copy(token.input, encoded + inputs_[kind].offset); });
    pass.segments.assign(1, {0, 0, 0, 0, int(end - first)});
    runner.run(program.encode, pass.encode, pass.segments);

    pass.segments.clear();
    for_each_token(
        [&](TokenIndex place, const CachedWindow::Token&, float* encoded, int kind, int i) {
          std::copy_n(encoded + program.tokens[kind].offset, program.tokens[kind].width,
                      pass.tokens[i]);
          pass.segments.push_back({place.row, place.token / per_step_, place.token, i, 1});
        });
    runner.run(program.token, pass.tokens, pass.segments);
    for_each_token([&](TokenIndex place, const CachedWindow::Token& token, float*, int, int i) {
      std::copy_n(pass.tokens[i], program.n_kept, kv_cache_->kept(place.row, token.slot));
    });
  }
}

// Computes the first `n_tokens` uncached tokens. With enough of them, each thread takes its own
// pass, and the threads wait for each other only before a layer attends. With few, the threads
// share each large op.
void WindowEngine::extend(const Runner& runner, std::int64_t n_tokens) {
  // A partial prefill is sized to end before the next call, so it plans no pass for the caller's
  // thread. A full prefill may still be running when the caller returns, so it plans a pass for
  // every thread, and the caller can take one.
  // A Delay or a Scan reads earlier tokens within a phase, so its passes cannot run in parallel.
  const int max_passes =
      program_->n_history() ? 1 : std::max(1, scheduler_.n_threads - (n_tokens < n_uncached()));
  // Each pass reads all the weights, which costs little while the caches hold them.
  const int fewest =
      program_->weight_bytes() > kLargeModelBytes ? kMinRowsPerThread : simd::kTileRows;
  for (auto n_left = std::min(n_tokens, n_uncached());
       n_left > 0 && !scheduler_.pool().cancel_requested();) {
    const int n_passes = std::clamp<std::int64_t>(n_left / fewest, 1, max_passes);
    TokenIndex next{0, 0};
    for (int i = 0; i < n_passes; ++i) {
      const int n_wanted = std::min<std::int64_t>(n_left / (n_passes - i), kPassRows);
      n_left -= plan(*passes_[i], next, n_wanted);
    }
    for (const Stage& phase : phases_) {
      const auto run_phase = [&](int index, int thread) {
        Runner own = runner;
        if (n_passes > 1) own.pool = nullptr, own.thread = thread;
        Pass& pass = *passes_[index];
        if (&phase == &phases_.front()) load_embeddings(pass);
        own.run(phase, pass.tokens, pass.segments);
        if (&phase == &phases_.back()) read_outputs(pass, own);
      };
      n_passes > 1 ? runner.pool->parallel_for(n_passes, runner.thread, run_phase)
                   : run_phase(0, runner.thread);
    }
    for (const auto& pass : std::span(passes_).first(n_passes)) {
      for (const Segment& done : pass->segments) windows_[done.env].n_cached += done.n_rows;
    }
  }
}

// Gives a pass `n_wanted` of the uncached tokens from `next` on, and the rest of the last one's
// group. Returns how many that is.
int WindowEngine::plan(Pass& pass, TokenIndex& next, int n_wanted) const {
  pass.segments.clear();
  int n_taken = 0;
  while (n_taken < n_wanted) {
    const CachedWindow& window = windows_[next.row];
    const int first = std::max(next.token, window.n_cached);
    const int end =
        std::min(window.n_tokens(), program_->group_end(first + n_wanted - n_taken - 1));
    if (end > first)
      pass.segments.push_back({next.row, window.n_steps() - 1, first, n_taken, end - first});
    n_taken += end - first;
    next = n_taken < n_wanted ? TokenIndex{next.row + 1, 0} : TokenIndex{next.row, end};
  }
  return n_taken;
}

void WindowEngine::load_embeddings(const Pass& pass) const {
  for (const Segment& segment : pass.segments) {
    for (int i = 0; i < segment.n_rows; ++i) {
      const int slot = windows_[segment.env].token(segment.position + i).slot;
      std::copy_n(kv_cache_->kept(segment.env, slot), program_->n_kept,
                  pass.tokens[segment.row + i]);
    }
  }
}

// Runs the final stage on those tokens of the pass that the caller reads.
void WindowEngine::read_outputs(Pass& pass, const Runner& runner) {
  pass.read.clear();
  int n_read = 0;
  for (const Segment& segment : pass.segments) {
    bool follows = false;  // the token before was read too
    for (int i = 0; i < segment.n_rows; ++i) {
      const int token = segment.position + i;
      CachedWindow::Output& state = windows_[segment.env].outputs[token];
      const bool is_read = state.computed = state.wanted;
      if (is_read) {
        if (!follows) pass.read.push_back({segment.env, segment.timestep, token, n_read, 0});
        ++pass.read.back().n_rows;
        std::copy_n(pass.tokens[segment.row + i], program_->n_carried, pass.final[n_read++]);
      }
      follows = is_read;
    }
  }
  runner.run(program_->final, pass.final, pass.read);
  for (const Segment& segment : pass.read) {
    for (int i = 0; i < segment.n_rows; ++i) {
      std::copy_n(pass.final[segment.row + i] + program_->outputs.offset, program_->outputs.width,
                  output(segment.env, segment.position + i));
    }
  }
}

bool WindowEngine::outputs_are_usable(Windows windows) const {
  const std::size_t width = program_->outputs.width;
  for (int row = 0; row < n_rows_; ++row) {
    for (int token = 0; token < std::ssize(windows[row]); ++token) {
      if (windows[row][token].wanted && !all_usable({output(row, token), width})) return false;
    }
  }
  return true;
}

}  // namespace fastdt
