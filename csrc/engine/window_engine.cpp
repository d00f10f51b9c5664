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

std::unique_ptr<const Program> checked(std::unique_ptr<const Program> program, int n_actions) {
  program->check();
  const auto uses_cache = [](const Op& op) {
    return std::holds_alternative<Append>(op) || std::holds_alternative<Attend>(op);
  };
  if (program->sliding || !program->action_token || !program->padding.empty() ||
      std::ranges::any_of(program->token.ops, uses_cache) || n_actions < 1 ||
      n_actions >= program->n_inputs - 1) {
    throw std::invalid_argument("this program cannot run on whole windows");
  }
  return program;
}

}  // namespace

WindowEngine::Pass::Pass(const Program& program, int encode_rows)
    : Matrices(program, encode_rows, kPassRows, kPassRows) {
  for (auto* list : {&segments, &read}) list->reserve(kPassRows);  // workers must not throw
}

WindowEngine::WindowEngine(std::unique_ptr<const Program> program, int n_actions, int n_threads)
    : program_(checked(std::move(program), n_actions)),
      per_step_(program_->tokens_per_step()),
      group_size_(largest_group(*program_)),
      phases_(1),
      inputs_{{n_actions + 1, program_->n_inputs - n_actions - 1}, {0, n_actions}},
      embeddings_(program_->tokens),
      scheduler_(n_threads, /*background=*/true, program_->weights(), program_->weight_bytes(),
                 [this](int thread) {
                   scheduler_.prefill_within_pause(n_uncached(),
                                                   [&](std::int64_t n) { prefill(thread, n); });
                 }) {
  if (per_step_ == 3) inputs_.insert(inputs_.begin(), {n_actions, 1});
  std::ranges::rotate(embeddings_, embeddings_.begin() + 1);  // the program lists the action first
  for (const Stage* stage : {&program_->token, &program_->window}) {
    for (const Op& op : stage->ops) {
      const auto* add = std::get_if<AddPosition>(&op);
      if (!add) continue;
      using enum AddPosition::Index;
      positions_.own_timestep |= add->index == kTimestep;
      positions_.newest_timestep |= add->index == kNewestTimestep;
      positions_.window_length |= add->index == kSlotFromEnd;
      if (add->index == kTimestep || add->index == kNewestTimestep) {
        n_timesteps_ = add->table.size() / add->target.width;
      }
    }
  }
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
    windows_.emplace_back(per_step_, positions_,
                          std::span(timesteps_).subspan(row * context, context));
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

bool WindowEngine::run(const WindowBatch& call) {
  if (call.n_rows < 1 || (per_step_ == 2 && call.selection.returns)) return false;
  scheduler_.begin_call();
  const bool can_reuse = std::exchange(last_call_finished_, false);
  if (!can_reuse || call.n_rows > std::ssize(windows_)) reallocate(call.n_rows);
  n_rows_ = call.n_rows;
  if (std::exchange(selection_, call.selection) != call.selection) {
    for (CachedWindow& window : windows_) window.n_cached = 0;
  }

  timesteps_read_ = {n_timesteps_, 0};
  for (auto& places : changed_) places.clear();
  for (int row = 0; row < n_rows_; ++row) {
    if (!gather(call, row)) return false;
    CachedWindow& window = windows_[row];
    const int n_steps = steps_.size();
    changed_in_row_.clear();
    window.update(steps_, n_steps * per_step_ - !selection_.actions, changed_in_row_);
    // A prefill computes no outputs in this mode, so the newest step is always computed again.
    if (selection_.newest_only) {
      window.n_cached = std::min(window.n_cached, (n_steps - 1) * per_step_);
    }
    for (const int token : changed_in_row_) {
      if (!all_usable(window.token(token).input)) return false;
      changed_[token % per_step_].push_back({row, token});
    }
  }

  n_computed_ += n_uncached();
  with_runner(0, [&](const Runner& runner) {
    embed_changed(runner);
    extend(runner, n_uncached(), /*between_calls=*/false);
  });
  for (int row = 0; row < n_rows_; ++row) {
    if (!write_outputs(call, row)) return false;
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
  with_runner(thread,
              [&](const Runner& runner) { extend(runner, n_tokens, /*between_calls=*/true); });
}

// Fills steps_ with a row's real steps. No real token attends to padding, so it is left out.
bool WindowEngine::gather(const WindowBatch& call, int row) {
  steps_.clear();
  const std::ptrdiff_t first = std::ptrdiff_t{row} * call.n_steps, end = first + call.n_steps;
  for (std::ptrdiff_t i = first; i < end; ++i) {
    const std::int64_t timestep = n_timesteps_ ? (call.timesteps ? call.timesteps[i] : -1) : 0;
    if (timestep < 0 || timestep >= std::max<std::int64_t>(n_timesteps_, 1)) return false;
    const float mask = call.mask ? call.mask[i] : 1;
    if (mask == 0 && !(selection_.newest_only && i == end - 1)) continue;
    if (mask != 1) return false;
    timesteps_read_ = {std::min(timesteps_read_.first, timestep),
                       std::max(timesteps_read_.second, timestep + 1)};
    GivenStep& step = steps_.emplace_back(GivenStep{{std::span(call.returns + i, 1)}, timestep});
    step.inputs[per_step_ - 2] = std::span(call.states + i * state_size(), state_size());
    step.inputs[per_step_ - 1] = std::span(call.actions + i * n_actions(), n_actions());
  }
  return !steps_.empty() && std::ssize(steps_) <= program_->context;
}

// Embeds the tokens whose inputs changed. The encode stage handles a row's action, return and state
// independently, so tokens from different steps can share a row.
void WindowEngine::embed_changed(const Runner& runner) {
  const Program& program = *program_;
  Pass& pass = *passes_[0];
  const std::size_t most = std::max({changed_[0].size(), changed_[1].size(), changed_[2].size()});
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
          std::copy_n(encoded + embeddings_[kind].offset, embeddings_[kind].width, pass.tokens[i]);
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
void WindowEngine::extend(const Runner& runner, std::int64_t n_tokens, bool between_calls) {
  const bool reads = !(between_calls && selection_.newest_only);
  // A partial prefill is sized to end before the next call, so it plans no pass for the caller's
  // thread. A full prefill may still be running when the caller returns, so it plans a pass for
  // every thread, and the caller can take one.
  const int max_passes = std::max(1, scheduler_.n_threads - (n_tokens < n_uncached()));
  // Each pass reads all the weights, which costs little while the caches hold them.
  const int fewest =
      program_->weight_bytes() > kLargeModelBytes ? kMinRowsPerThread : simd::kTileRows;
  for (auto n_left = std::min(n_tokens, n_uncached());
       n_left > 0 && !scheduler_.pool().cancel_requested();) {
    const int n_passes = std::clamp<std::int64_t>(n_left / fewest, 1, max_passes);
    TokenIndex next{0, 0};
    for (int i = 0; i < n_passes; ++i) {
      const int n_wanted = std::min<std::int64_t>(n_left / (n_passes - i), kPassRows);
      plan(*passes_[i], next, n_wanted);
      n_left -= n_wanted;
    }
    for (const Stage& phase : phases_) {
      const auto run_phase = [&](int index, int thread) {
        Runner own = runner;
        if (n_passes > 1) own.pool = nullptr, own.thread = thread;
        Pass& pass = *passes_[index];
        if (&phase == &phases_.front()) load_embeddings(pass);
        own.run(phase, pass.tokens, pass.segments);
        if (&phase == &phases_.back() && reads) read_outputs(pass, own);
      };
      n_passes > 1 ? runner.pool->parallel_for(n_passes, runner.thread, run_phase)
                   : run_phase(0, runner.thread);
    }
    for (const auto& pass : std::span(passes_).first(n_passes)) {
      for (const Segment& done : pass->segments) windows_[done.env].n_cached += done.n_rows;
    }
  }
}

// Gives a pass `n_wanted` of the uncached tokens from `next` on.
void WindowEngine::plan(Pass& pass, TokenIndex& next, int n_wanted) const {
  pass.segments.clear();
  for (int n_taken = 0; n_taken < n_wanted;) {
    const CachedWindow& window = windows_[next.row];
    const int first = std::max(next.token, window.n_cached);
    const int count = std::min(window.n_tokens() - first, n_wanted - n_taken);
    if (count > 0) pass.segments.push_back({next.row, window.n_steps() - 1, first, n_taken, count});
    n_taken += count;
    next = n_taken < n_wanted ? TokenIndex{next.row + 1, 0} : TokenIndex{next.row, first + count};
  }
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
void WindowEngine::read_outputs(Pass& pass, const Runner& runner) const {
  pass.read.clear();
  int n_read = 0;
  for (const Segment& segment : pass.segments) {
    bool follows = false;  // the token before was read too
    for (int i = 0; i < segment.n_rows; ++i) {
      const int token = segment.position + i, kind = token % per_step_;
      const bool is_read = kind >= first_read() && kind < first_read() + selection_.per_step() &&
                           (!selection_.newest_only || token / per_step_ == segment.timestep);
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

bool WindowEngine::write_outputs(const WindowBatch& call, int row) const {
  const std::ptrdiff_t size = selection_.per_step() * program_->outputs.width;
  const int n_written = selection_.newest_only ? 1 : call.n_steps;
  float* target = call.outputs + row * size * n_written;
  int step = selection_.newest_only ? windows_[row].n_steps() - 1 : 0;
  const std::ptrdiff_t end = (row + std::ptrdiff_t{1}) * call.n_steps;
  for (int i = 0; i < n_written; ++i) {
    const bool padding = call.mask && call.mask[end - n_written + i] == 0;
    if (padding || step == windows_[row].n_steps()) {
      std::fill_n(target + i * size, size, 0.f);
    } else {
      std::copy_n(output(row, step++ * per_step_ + first_read()), size, target + i * size);
    }
  }
  return all_usable({target, std::size_t(size * n_written)});
}

}  // namespace fastdt
