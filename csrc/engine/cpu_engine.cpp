#include "engine/cpu_engine.h"

#include <algorithm>
#include <stdexcept>

namespace fastdt {
namespace {

// Rebuilding a window takes long, so it uses smaller groups. They balance the threads better, and
// let a cancelled prefill stop sooner.
constexpr int kRebuildGroup = 8;

int checked(int num_envs) {
  if (num_envs < 1) throw std::invalid_argument("num_envs must be at least 1");
  return num_envs;
}

// What a step reads. A large KV cache is left out, since it would only evict the weights.
std::vector<Block> blocks_read(const Program& program, const KvCache& kv_cache) {
  std::vector<Block> blocks;
  if (kv_cache.memory().size_bytes() <= kLargeModelBytes) blocks.push_back(kv_cache.memory());
  blocks.insert(blocks.end(), program.weights().begin(), program.weights().end());
  return blocks;
}

}  // namespace

CpuEngine::Workspace::Workspace(const Program& program, int group_size, int pass_rows)
    : Matrices(program, group_size, pass_rows, group_size) {
  for (auto* segments : {&newest, &wanted, &pass}) segments->reserve(group_size);
}

CpuEngine::CpuEngine(std::unique_ptr<Program> program, int num_envs, int n_threads,
                     Background background)
    : program_(std::move(program)),
      kv_cache_(*program_, checked(num_envs), /*reserved_steps=*/program_->window_steps),
      group_size_(std::min(largest_group(*program_), num_envs)),
      pass_rows_(std::min(kPassRows, group_size_ * kv_cache_.capacity)),
      positions_follow_window_(kv_cache_.timeline.padded ||
                               program_->reads(PositionIndex::kNewestTimestep) ||
                               program_->reads(PositionIndex::kSlotFromEnd)),
      progress_(num_envs),
      scheduler_(
          n_threads, background, blocks_read(*program_, kv_cache_), program_->weight_bytes(),
          program_->window.ops.empty() ? std::function<void(int)>()
                                       : [this](int thread) { prefill(thread); }) {
  unprepared_.reserve(num_envs);
  for (int thread = 0; thread < scheduler_.pool_size(); ++thread) {
    workspaces_.push_back(std::make_unique<Workspace>(*program_, group_size_, pass_rows_));
    scratch_.push_back(std::make_unique<OpScratch>(*program_, kv_cache_));
  }
}

bool CpuEngine::is_prepared(std::int64_t env, std::int64_t timestep) const {
  const Timeline& timeline = kv_cache_.timeline;
  if (program_->window.ops.empty() || timeline.first(timestep) == timeline.first_new(timestep)) {
    return true;
  }
  return timestep > 0 && progress_[env].prepared && progress_[env].next_timestep == timestep;
}

// Whether the caches that step `timestep` leaves behind also serve the next step.
bool CpuEngine::stays_prepared(std::int64_t timestep) const {
  const bool still_filling = timestep + 1 < program_->context;
  return program_->window.ops.empty() || program_->window_steps == 1 ||
         (still_filling && !positions_follow_window_);
}

// Runs work(first, end, runner) over groups of environments, `n_rebuilds` of which need their whole
// window computed. With enough environments, each thread takes whole groups. With few, the threads
// share each large op instead, and so read the weights only once.
template <typename Work>
void CpuEngine::for_each_group(int n_envs, int n_rebuilds, int owner, const Work& work) {
  const std::int64_t n_rows = std::int64_t{n_envs} * program_->tokens_per_step() +
                              std::int64_t{n_rebuilds} * kv_cache_.capacity;
  const bool by_group =
      n_envs >= scheduler_.n_threads && n_rows >= kMinRowsPerThread * scheduler_.n_threads;
  const bool use_pool = scheduler_.n_threads > 1 &&
                        (by_group || n_rebuilds > 0 || program_->weight_bytes() > kLargeModelBytes);
  if (use_pool) scheduler_.pool().wake_workers();

  int size = 2 * n_rebuilds > n_envs ? std::min(group_size_, kRebuildGroup) : group_size_;
  if (by_group) size = std::min(size, (n_envs + scheduler_.n_threads - 1) / scheduler_.n_threads);
  if (by_group && n_rebuilds > 0) {  // each thread gets several groups, in case one starts late
    const int fewest = (2 * kMinRowsPerThread + kv_cache_.capacity - 1) / kv_cache_.capacity;
    size = std::min(size, std::max(fewest, n_envs / (4 * scheduler_.n_threads)));
  }
  const int n_groups = (n_envs + size - 1) / size;
  const auto run_group = [&](std::int64_t group, int thread) {
    ThreadPool* pool = use_pool && !by_group ? &scheduler_.pool() : nullptr;
    work(n_envs * group / n_groups, n_envs * (group + 1) / n_groups,
         Runner{*program_, kv_cache_, scratch_, pool, thread});
  };
  if (use_pool && by_group) {
    scheduler_.pool().parallel_for(n_groups, owner, run_group);
  } else {
    for (int group = 0; group < n_groups; ++group) run_group(group, owner);
  }
  if (use_pool) scheduler_.pool().allow_sleep();
}

bool CpuEngine::step(const StepBatch& steps) {
  bool late = scheduler_.begin_call();
  int n_rebuilds = 0;
  for (int row = 0; row < steps.n_rows; ++row) {
    if (is_prepared(steps.env_ids[row], steps.timesteps[row])) continue;
    ++n_rebuilds;
    late |= steps.timesteps[row] > 0;  // an episode's first step cannot be prefilled
  }
  for_each_group(steps.n_rows, n_rebuilds, 0, [&](int first, int end, const Runner& runner) {
    step_group(steps, first, end, runner);
  });
  scheduler_.end_call(!std::ranges::all_of(progress_, &Progress::prepared));
  return !late;
}

void CpuEngine::remember(const StepBatch& steps) {
  scheduler_.cancel_prefill();
  for_each_group(steps.n_rows, 0, 0, [&](int first, int end, const Runner& runner) {
    embed_new_tokens(steps, first, end, runner);
  });
  for (int row = 0; row < steps.n_rows; ++row) {
    progress_[steps.env_ids[row]] = {steps.timesteps[row] + 1,
                                     program_->window.ops.empty() || program_->window_steps == 1};
  }
}

void CpuEngine::step_group(const StepBatch& steps, int first, int end, const Runner& runner) {
  const Program& program = *program_;
  const Timeline& timeline = kv_cache_.timeline;
  Workspace& space = *workspaces_[runner.thread];

  embed_new_tokens(steps, first, end, runner);

  if (!program.window.ops.empty()) {
    space.wanted.clear();
    for (const Segment& step : space.newest) {
      std::int64_t from = timeline.first(step.timestep);
      if (is_prepared(step.env, step.timestep)) {  // padding may see the step's new tokens
        from += program.group_start(timeline.first_new(step.timestep) - from);
      }
      space.wanted.push_back(
          {step.env, step.timestep, from, step.row, int(step.position + 1 - from)});
    }
    extend_windows(runner, /*carry_newest=*/true);
  }

  runner.run(program.final, space.final, space.newest);
  for (const Segment& step : space.newest) {
    std::copy_n(space.final[step.row] + program.outputs.offset, program.outputs.width,
                steps.outputs + std::ptrdiff_t{first + step.row} * program.outputs.width);
    progress_[step.env] = {step.timestep + 1, stays_prepared(step.timestep)};
  }
}

// Runs the encode and token stages on these rows, and stores the result for later stages.
void CpuEngine::embed_new_tokens(const StepBatch& steps, int first, int end, const Runner& runner) {
  const Program& program = *program_;
  const Timeline& timeline = kv_cache_.timeline;
  Workspace& space = *workspaces_[runner.thread];

  space.newest.clear();
  for (int row = first; row < end; ++row) {
    const std::int64_t timestep = steps.timesteps[row];
    space.newest.push_back(
        {steps.env_ids[row], timestep, timeline.end(timestep) - 1, row - first, 1});
    std::copy_n(steps.inputs + std::ptrdiff_t{row} * program.n_inputs, program.n_inputs,
                space.encode[row - first]);
  }
  runner.run(program.encode, space.encode, space.newest);

  space.pass.clear();
  int row = 0;
  for (const Segment& step : space.newest) {
    const std::int64_t from = timeline.first_new(step.timestep);
    const int n_new = step.position + 1 - from;
    space.pass.push_back({step.env, step.timestep, from, row, n_new});
    for (const Columns token : std::span(program.tokens).last(n_new)) {
      std::copy_n(space.encode[step.row] + token.offset, token.width, space.tokens[row++]);
    }
  }
  runner.run(program.token, space.tokens, space.pass);

  for (int i = 0; const Segment& added : space.pass) {
    const simd::Rows rows = space.tokens.from(added.row);
    for (int r = 0; r < added.n_rows; ++r) {
      std::copy_n(rows[r], program.n_kept, kv_cache_.kept(added.env, added.position + r));
    }
    std::copy_n(rows[added.n_rows - 1], program.n_carried, space.final[i++]);
  }
}

// Extends the KV cache by the workspace's `wanted` tokens, in passes of bounded size. Both a step
// and a prefill use this. With `carry_newest`, each segment's last token is copied to the row of
// the final stage that the segment's `row` names.
void CpuEngine::extend_windows(const Runner& runner, bool carry_newest) {
  const Program& program = *program_;
  const Timeline& timeline = kv_cache_.timeline;
  Workspace& space = *workspaces_[runner.thread];

  for (std::span<Segment> wanted = space.wanted; !wanted.empty();) {
    space.pass.clear();
    int n_rows = 0;
    for (const Segment& rest : wanted) {
      const int room = pass_rows_ - n_rows;
      if (n_rows > 0 && rest.n_rows > room) break;
      // A pass that cannot hold all of a segment ends before the group that it would cut.
      const int slot = rest.position - timeline.first(rest.timestep);
      const int count =
          rest.n_rows <= room ? rest.n_rows : std::max(1, program.group_start(slot + room) - slot);
      space.pass.push_back({rest.env, rest.timestep, rest.position, n_rows, count});
      const std::int64_t first_real = timeline.first_real(rest.timestep);
      for (int i = 0; i < space.pass.back().n_rows; ++i) {
        const std::int64_t position = rest.position + i;
        const float* kept =
            position < first_real
                ? program.padding.data() + position % timeline.per_step * program.n_kept
                : kv_cache_.kept(rest.env, position);
        std::copy_n(kept, program.n_kept, space.tokens[n_rows++]);
      }
    }
    runner.run(program.window, space.tokens, space.pass);

    for (const Segment& done : space.pass) {
      Segment& rest = wanted.front();
      rest.position += done.n_rows;
      rest.n_rows -= done.n_rows;
      if (rest.n_rows > 0) break;
      if (carry_newest) {
        std::copy_n(space.tokens[done.row + done.n_rows - 1], program.n_carried,
                    space.final[rest.row]);
      }
      wanted = wanted.subspan(1);
    }
  }
}

Program& CpuEngine::idle_program() {
  scheduler_.cancel_prefill();
  std::ranges::fill(progress_, Progress{});
  return *program_;
}

void CpuEngine::prepare() {
  scheduler_.cancel_prefill();
  prefill(0);
}

void CpuEngine::prefill(int thread) {
  const Timeline& timeline = kv_cache_.timeline;
  unprepared_.clear();
  for (int env = 0; env < num_envs(); ++env) {
    if (!progress_[env].prepared) unprepared_.push_back(env);
  }
  const int n_envs = unprepared_.size();
  for_each_group(n_envs, n_envs, thread, [&](int first, int end, const Runner& runner) {
    if (scheduler_.pool().cancel_requested()) return;
    const auto envs = std::span(unprepared_).subspan(first, end - first);
    std::vector<Segment>& wanted = workspaces_[runner.thread]->wanted;
    wanted.clear();
    for (const std::int64_t env : envs) {
      const std::int64_t timestep = progress_[env].next_timestep, from = timeline.first(timestep);
      wanted.push_back({env, timestep, from, 0, int(timeline.first_new(timestep) - from)});
    }
    extend_windows(runner, /*carry_newest=*/false);
    for (const std::int64_t env : envs) progress_[env].prepared = true;
  });
}

}  // namespace fastdt
