#include "engine/window_engine.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/engine.h"

namespace fastdt {
namespace {

bool all_usable(std::span<const float> values) {
  // Counted, not branched on, so that the loop vectorises.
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
      crew_(n_threads, /*background=*/true, *program_, [this](int member) {
        crew_.within_pause(n_uncached(), [&](std::int64_t n) { prepare_as(member, n); });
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
void WindowEngine::start_over(int n_rows) {
  const std::size_t context = program_->context;
  memory_.emplace(*program_, n_rows, /*lead=*/0);
  timesteps_.assign(n_rows * context, 0);
  outputs_ = std::make_unique<float[]>(n_rows * context * per_step_ * program_->outputs.width);
  windows_.clear();
  for (int row = 0; row < n_rows; ++row) {
    windows_.emplace_back(per_step_, positions_,
                          std::span(timesteps_).subspan(row * context, context));
  }
  while (std::ssize(scratch_) < crew_.n_members()) {
    scratch_.push_back(std::make_unique<OpScratch>(*program_, *memory_));
  }
}

float* WindowEngine::output(int row, int token) const {
  const std::ptrdiff_t n_tokens = program_->context * per_step_;
  return &outputs_[(row * n_tokens + token) * program_->outputs.width];
}

std::int64_t WindowEngine::n_uncached() const {
  std::int64_t count = 0;
  for (const Window& window : std::span(windows_).first(n_rows_)) {
    count += window.n_tokens() - window.n_cached;
  }
  return count;
}

template <typename Work>
void WindowEngine::with_runner(int leader, const Work& work) {
  constexpr int kRowsWorthHelp = 2 * simd::kTileRows;  // the fewest that make two passes
  const bool worth_help = crew_.n_threads > 1 && (n_uncached() >= kRowsWorthHelp ||
                                                  program_->weight_bytes() > kBytesWorthHelp);
  Team* team = worth_help ? &crew_.team() : nullptr;
  if (team) team->rally();
  work(Runner{*program_, *memory_, scratch_, team, leader, timesteps_.data()});
  if (team) team->dismiss();
}

bool WindowEngine::run(const Windows& call) {
  if (call.n_rows < 1 || (per_step_ == 2 && call.reading.returns)) return false;
  crew_.begin_call();
  const bool was_intact = std::exchange(intact_, false);
  if (!was_intact || call.n_rows > std::ssize(windows_)) start_over(call.n_rows);
  n_rows_ = call.n_rows;
  if (std::exchange(reading_, call.reading) != call.reading) {
    for (Window& window : windows_) window.n_cached = 0;
  }

  timesteps_read_ = {n_timesteps_, 0};
  for (auto& places : unseen_) places.clear();
  for (int row = 0; row < n_rows_; ++row) {
    if (!gather(call, row)) return false;
    Window& window = windows_[row];
    const int n_steps = steps_.size();
    unseen_in_row_.clear();
    window.become(steps_, n_steps * per_step_ - !reading_.actions, unseen_in_row_);
    if (reading_.newest_only) {  // the tokens that are cached may never have been read
      window.n_cached = std::min(window.n_cached, (n_steps - 1) * per_step_);
    }
    for (const int token : unseen_in_row_) {
      if (!all_usable(window.token(token).input)) return false;
      unseen_[token % per_step_].push_back({row, token});
    }
  }

  n_computed_ += n_uncached();
  with_runner(0, [&](const Runner& runner) {
    embed_unseen(runner);
    extend(runner, n_uncached(), /*between_calls=*/false);
  });
  for (int row = 0; row < n_rows_; ++row) {
    if (!write_outputs(call, row)) return false;
    windows_[row].anticipate();
  }
  intact_ = true;
  crew_.end_call(n_uncached() > 0);
  return true;
}

void WindowEngine::prepare() {
  crew_.take_over();
  if (intact_) prepare_as(0, n_uncached());
}

void WindowEngine::prepare_as(int member, std::int64_t n_tokens) {
  with_runner(member,
              [&](const Runner& runner) { extend(runner, n_tokens, /*between_calls=*/true); });
}

// Fills steps_ with a row's real steps. No real token attends to padding, so it is left out.
bool WindowEngine::gather(const Windows& call, int row) {
  steps_.clear();
  const std::ptrdiff_t first = std::ptrdiff_t{row} * call.n_steps, end = first + call.n_steps;
  for (std::ptrdiff_t i = first; i < end; ++i) {
    const std::int64_t timestep = n_timesteps_ ? (call.timesteps ? call.timesteps[i] : -1) : 0;
    if (timestep < 0 || timestep >= std::max<std::int64_t>(n_timesteps_, 1)) return false;
    const float mask = call.mask ? call.mask[i] : 1;
    if (mask == 0 && !(reading_.newest_only && i == end - 1)) continue;
    if (mask != 1) return false;
    timesteps_read_ = {std::min(timesteps_read_.first, timestep),
                       std::max(timesteps_read_.second, timestep + 1)};
    GivenStep& step = steps_.emplace_back(GivenStep{{std::span(call.returns + i, 1)}, timestep});
    step.inputs[per_step_ - 2] = std::span(call.states + i * state_size(), state_size());
    step.inputs[per_step_ - 1] = std::span(call.actions + i * n_actions(), n_actions());
  }
  return !steps_.empty() && std::ssize(steps_) <= program_->context;
}

// The encode stage treats a row's action, return and state apart, so any three can share a row.
void WindowEngine::embed_unseen(const Runner& runner) {
  const Program& program = *program_;
  Pass& pass = *passes_[0];
  const std::size_t most = std::max({unseen_[0].size(), unseen_[1].size(), unseen_[2].size()});
  for (std::size_t first = 0; first < most; first += group_size_) {
    const std::size_t end = std::min(most, first + group_size_);
    const auto for_each_token = [&](const auto& work) {
      for (int kind = 0, n_done = 0; kind < per_step_; ++kind) {
        for (std::size_t i = first; i < std::min(end, unseen_[kind].size()); ++i) {
          const Place place = unseen_[kind][i];
          work(place, windows_[place.row].token(place.token), pass.encode[i - first], kind,
               n_done++);
        }
      }
    };
    for_each_token([&](Place, const Window::Token& token, float* encoded, int kind, int) {
      std::ranges::copy(token.input, encoded + inputs_[kind].offset);
    });
    pass.segments.assign(1, {0, 0, 0, 0, int(end - first)});
    runner.run(program.encode, pass.encode, pass.segments);

    pass.segments.clear();
    for_each_token([&](Place place, const Window::Token&, float* encoded, int kind, int i) {
      std::copy_n(encoded + embeddings_[kind].offset, embeddings_[kind].width, pass.tokens[i]);
      pass.segments.push_back({place.row, place.token / per_step_, place.token, i, 1});
    });
    runner.run(program.token, pass.tokens, pass.segments);
    for_each_token([&](Place place, const Window::Token& token, float*, int, int i) {
      std::copy_n(pass.tokens[i], program.n_kept, memory_->kept(place.row, token.slot));
    });
  }
}

// Brings the first `n_tokens` uncached tokens up to date. With enough of them each thread takes its
// own, and they meet only where a layer attends; with few, the threads share each large op.
void WindowEngine::extend(const Runner& runner, std::int64_t n_tokens, bool between_calls) {
  const bool reads = !(between_calls && reading_.newest_only);
  // A part of the job ends before the caller is back. The whole may not, so it leaves it a pass.
  const int n_present = std::max(1, crew_.n_threads - (n_tokens < n_uncached()));
  // Each pass reads all the weights, which costs little while the caches hold them.
  const int fewest =
      program_->weight_bytes() > kBytesWorthHelp ? kRowsWorthOwnRead : simd::kTileRows;
  for (auto n_left = std::min(n_tokens, n_uncached()); n_left > 0 && !crew_.team().recalled();) {
    const int n_passes = std::clamp<std::int64_t>(n_left / fewest, 1, n_present);
    Place next{0, 0};
    for (int i = 0; i < n_passes; ++i) {
      const int n_wanted = std::min<std::int64_t>(n_left / (n_passes - i), kPassRows);
      plan(*passes_[i], next, n_wanted);
      n_left -= n_wanted;
    }
    for (const Stage& phase : phases_) {
      const auto run_phase = [&](int index, int member) {
        Runner own = runner;
        if (n_passes > 1) own.team = nullptr, own.member = member;
        Pass& pass = *passes_[index];
        if (&phase == &phases_.front()) load_embeddings(pass);
        own.run(phase, pass.tokens, pass.segments);
        if (&phase == &phases_.back() && reads) read_outputs(pass, own);
      };
      n_passes > 1 ? runner.team->share(n_passes, runner.member, run_phase)
                   : run_phase(0, runner.member);
    }
    for (const auto& pass : std::span(passes_).first(n_passes)) {
      for (const Segment& done : pass->segments) windows_[done.env].n_cached += done.n_rows;
    }
  }
}

// Gives a pass `n_wanted` of the uncached tokens from `next` on.
void WindowEngine::plan(Pass& pass, Place& next, int n_wanted) const {
  pass.segments.clear();
  for (int n_taken = 0; n_taken < n_wanted;) {
    const Window& window = windows_[next.row];
    const int first = std::max(next.token, window.n_cached);
    const int count = std::min(window.n_tokens() - first, n_wanted - n_taken);
    if (count > 0) pass.segments.push_back({next.row, window.n_steps() - 1, first, n_taken, count});
    n_taken += count;
    next = n_taken < n_wanted ? Place{next.row + 1, 0} : Place{next.row, first + count};
  }
}

void WindowEngine::load_embeddings(const Pass& pass) const {
  for (const Segment& segment : pass.segments) {
    for (int i = 0; i < segment.n_rows; ++i) {
      const int slot = windows_[segment.env].token(segment.position + i).slot;
      std::copy_n(memory_->kept(segment.env, slot), program_->n_kept, pass.tokens[segment.row + i]);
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
      const bool is_read = kind >= first_read() && kind < first_read() + reading_.per_step() &&
                           (!reading_.newest_only || token / per_step_ == segment.timestep);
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

bool WindowEngine::write_outputs(const Windows& call, int row) const {
  const std::ptrdiff_t size = reading_.per_step() * program_->outputs.width;
  const int n_written = reading_.newest_only ? 1 : call.n_steps;
  float* target = call.outputs + row * size * n_written;
  int step = reading_.newest_only ? windows_[row].n_steps() - 1 : 0;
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
