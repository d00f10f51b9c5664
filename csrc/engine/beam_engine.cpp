#include "engine/beam_engine.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <stdexcept>
#include <string>

namespace fastdt {
namespace {

// With this many rows in a pass, its matrix and a panel of weights stay in the cache.
constexpr int kBeamRows = 72;
constexpr int kGreedyRows = 36;
// Fewer beams than this are not worth another thread's read of all the weights.
constexpr int kMinBeamsPerThread = 4;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("the beam engine got bad ") + what);
}

// An odd distance between a path's nodes spreads them over the sets of the processor's cache.
int spacing(int n_beams) { return n_beams | 1; }

int checked_size(double size) {
  require(size >= 1 && size <= INT_MAX, "sizes");
  return size;
}

TokenProgram checked(TokenProgram program, const BeamLimits& limits) {
  const Program& blocks = *program.blocks;
  const std::size_t width = blocks.tokens[0].width, per_step = program.heads.size();
  require(per_step >= 2 && blocks.context % per_step == 0, "dimensions");
  for (const simd::PackedWeights& head : program.heads) {
    require(head.inputs == blocks.outputs.width && head.outputs == program.heads[0].outputs,
            "heads");
    require(!simd::is_integer(head.packing), "heads' precision");
  }
  require(program.embeddings.size() == per_step * program.heads[0].outputs * width &&
              program.positions.size() == blocks.context * width,
          "tables");
  for (const CacheShape& cache : blocks.caches) {
    require(std::size_t(cache.n_heads) * cache.head_size == width, "caches");
  }
  for (const int limit : {limits.num_envs, limits.group_size, limits.n_beams, limits.beam_tokens,
                          limits.prefix_tokens}) {
    checked_size(limit);
  }
  return program;
}

}  // namespace

BeamEngine::BeamEngine(TokenProgram program, BeamLimits limits, int n_threads)
    : program_(checked(std::move(program), limits)),
      limits_(limits),
      width_(program_.blocks->tokens[0].width),
      per_step_(program_.heads.size()),
      context_(program_.blocks->context / per_step_),
      max_path_(context_ * (per_step_ - 1)),
      ring_size_(checked_size(double(limits.prefix_tokens) + program_.blocks->sliding * max_path_)),
      stride_(simd::padded(width_)),
      n_nodes_(checked_size(double(limits.num_envs) * ring_size_ +
                            (double(limits.group_size) * limits.n_beams + 1) * limits.beam_tokens)),
      token_stage_(split_at_cache_ops(program_.blocks->token)),
      final_stage_(split_at_cache_ops(program_.blocks->final)),
      unused_kv_cache_(*program_.blocks, /*num_envs=*/0, /*reserved_steps=*/0),
      arena_([&] {
        const double bytes = 8. * program_.blocks->caches.size() * n_nodes_ * stride_;
        require_memory(bytes + 8. * limits.group_size * limits.n_beams * max_path_);
        return bytes + 4096;
      }()),
      nodes_(arena_.take(2 * program_.blocks->caches.size() * n_nodes_ * stride_)),
      prefix_lengths_(limits.num_envs),
      scheduler_(n_threads, Background::kNone, program_.blocks->weights(),
                 program_.blocks->weight_bytes(), /*prefill=*/{}) {
  const std::size_t n_beams = limits.group_size * limits.n_beams;
  beams_ = next_ = {std::vector<int>(n_beams * max_path_), std::vector<int>(n_beams),
                    std::vector<std::int64_t>(n_beams)};
  const Program& blocks = *program_.blocks;
  const std::ptrdiff_t stride = staggered_stride(std::max(blocks.token.width, blocks.final.width));
  for (int thread = 0; thread < scheduler_.pool_size(); ++thread) {
    workspaces_.push_back({{arena_.take(kBeamRows * stride), stride},
                           arena_.take(kBeamRows * simd::path_scores_size(max_path_)),
                           std::vector<simd::Path>(kBeamRows),
                           std::vector<int>(ring_size_)});
    scratch_.push_back(std::make_unique<OpScratch>(blocks, unused_kv_cache_));
  }
}

BeamEngine::SplitStage BeamEngine::split_at_cache_ops(const Stage& stage) const {
  SplitStage parts;
  for (const Op& op : stage.ops) {
    if (const auto* append = std::get_if<Append>(&op)) {
      parts.push_back(*append);
    } else if (const auto* attend = std::get_if<Attend>(&op)) {
      require(attend->queries.width == width_ && attend->slot_bias.empty(), "attention");
      parts.push_back(*attend);
    } else {
      require(std::holds_alternative<Linear>(op) || std::holds_alternative<Norm>(op), "ops");
      if (parts.empty() || parts.back().index() > 0) parts.push_back(Stage{{}, stage.width});
      std::get<Stage>(parts.back()).ops.push_back(op);
    }
  }
  return parts;
}

simd::Rows BeamEngine::cache(int index, bool values) const {
  return {nodes_ + (2 * index + values) * stride_ * n_nodes_, stride_};
}

std::int64_t BeamEngine::first_slot_seen(std::int64_t position) const {
  return std::max<std::int64_t>(0, position / per_step_ - context_ + 1) * (per_step_ - 1);
}

void BeamEngine::check_token(int token) const { require(token >= 0 && token < n_bins(), "tokens"); }

void BeamEngine::check(std::span<const Prefix> prefixes) const {
  require(!prefixes.empty() && std::ssize(prefixes) <= limits_.group_size, "prefixes");
  const auto end = [](const Prefix& prefix) { return prefix.n_kept + std::ssize(prefix.tokens); };
  for (const Prefix& prefix : prefixes) {
    require(prefix.env >= 0 && prefix.env < limits_.num_envs &&
                std::ranges::count(prefixes, prefix.env, &Prefix::env) == 1,
            "environments");
    const std::int64_t held = prefix_lengths_[prefix.env];
    const bool continues = program_.blocks->sliding && !prefix.tokens.empty() &&
                           prefix.n_kept <= held && prefix.n_kept >= held - limits_.prefix_tokens;
    require(prefix.n_kept == 0 || (prefix.n_kept > 0 && continues), "kept tokens");
    require(std::ssize(prefix.tokens) <= limits_.prefix_tokens &&
                (program_.blocks->sliding || end(prefix) <= program_.blocks->context) &&
                end(prefix) % per_step_ == end(prefixes[0]) % per_step_ &&
                (end(prefix) == 0 || !is_value(end(prefix) - 1)),
            "lengths");
    for (const int token : prefix.tokens) check_token(token);
  }
}

void BeamEngine::check(std::span<const int> parents, std::span<const int> tokens,
                       int n_greedy) const {
  const int dimension = beams_.positions[0] % per_step_;
  require(n_greedy == 0 || (n_greedy > 0 && n_greedy < per_step_ - 1 - dimension), "greedy tokens");
  require(!parents.empty() && parents.size() == tokens.size() &&
              parents.size() <= next_.lengths.size() &&
              (1. + n_greedy) * spacing(parents.size()) <= n_nodes_ - n_nodes_used_,
          "beams");
  for (const int parent : parents) {
    require(parent >= 0 && parent < beams_.count, "parents");
    require(program_.blocks->sliding || beams_.positions[parent] < program_.blocks->context,
            "lengths");
  }
  for (const int token : tokens) check_token(token);
}

// Runs work(task, runner). Threads take whole tasks, or share the ops of a single one.
template <typename Work>
void BeamEngine::run_tasks(int n_tasks, const Work& work) {
  scheduler_.begin_call();
  ThreadPool& pool = scheduler_.pool();
  if (scheduler_.n_threads > 1) pool.wake_workers();
  ThreadPool* op_pool = scheduler_.n_threads > 1 && n_tasks == 1 ? &pool : nullptr;
  const auto run_task = [&](int task, int thread) {
    work(task, Runner{*program_.blocks, unused_kv_cache_, scratch_, op_pool, thread});
  };
  n_tasks == 1 ? run_task(0, 0) : pool.parallel_for(n_tasks, 0, run_task);
  pool.allow_sleep();
}

void BeamEngine::extend_prefixes(std::span<const Prefix> prefixes, float* logits) {
  check(prefixes);
  beams_.count = prefixes.size();
  n_nodes_used_ = limits_.num_envs * ring_size_;
  run_tasks(prefixes.size(), [&](int beam, const Runner& runner) {
    extend_prefix(prefixes[beam], beam, logits + std::ptrdiff_t{beam} * n_bins(), runner);
  });
}

void BeamEngine::extend_prefix(const Prefix& prefix, int beam, float* logits,
                               const Runner& runner) {
  Workspace& space = workspaces_[runner.thread];
  const std::int64_t end = prefix.n_kept + std::ssize(prefix.tokens);
  prefix_lengths_[prefix.env] = beams_.positions[beam] = end;
  beams_.lengths[beam] = 0;
  if (end == 0) return void(std::fill_n(logits, n_bins(), 0.f));

  const std::int64_t origin = first_slot_seen(prefix.n_kept);
  for (std::int64_t each = origin; each < slot(end); ++each) {
    space.prefix_nodes[each - origin] = prefix.env * ring_size_ + each % ring_size_;
  }
  int n_rows = 0;
  for (std::int64_t position = prefix.n_kept; position < end; ++position) {
    if (is_value(position)) continue;
    if (n_rows == kBeamRows) run(token_stage_, 0, std::exchange(n_rows, 0), true, runner);
    const std::int64_t first = first_slot_seen(position);
    space.paths[n_rows] = {&space.prefix_nodes[first - origin], int(slot(position) + 1 - first)};
    embed(space.matrix[n_rows++], prefix.tokens[position - prefix.n_kept], position);
  }
  run(token_stage_, 0, n_rows, true, runner);
  predict(n_rows - 1, 1, end, logits, runner);
  const auto [nodes, length] = space.paths[n_rows - 1];
  std::copy_n(nodes, beams_.lengths[beam] = length, path(beams_, beam));
}

void BeamEngine::extend_beams(std::span<const int> parents, std::span<const int> tokens,
                              int n_greedy, std::int64_t* chosen, float* logits) {
  check(parents, tokens, n_greedy);
  const int n_beams = parents.size();
  const std::int64_t position = beams_.positions[0];  // other beams differ only by whole steps
  const bool stored = !is_value(position);

  // Every thread gets the same number of tasks. Tasks that add several tokens take fewer beams, so
  // that their nodes stay in the cache.
  const int n_busy = std::clamp(n_beams / kMinBeamsPerThread, 1, scheduler_.n_threads);
  const int n_at_once = n_busy * (n_greedy ? kGreedyRows : kBeamRows);
  const int n_tasks = (n_beams + n_at_once - 1) / n_at_once * n_busy;
  run_tasks(n_tasks, [&](std::int64_t task, const Runner& runner) {
    Workspace& space = workspaces_[runner.thread];
    const int first = n_beams * task / n_tasks, n_rows = n_beams * (task + 1) / n_tasks - first;
    float* const own_logits = logits + std::ptrdiff_t{first} * n_bins();
    for (int round = 0; round <= n_greedy; ++round) {
      for (int row = 0, beam = first; row < n_rows; ++row, ++beam) {
        int token = tokens[beam];
        if (round > 0) {
          const float* last = own_logits + row * n_bins();
          token = std::max_element(last, last + n_bins()) - last;
          chosen[std::ptrdiff_t{round - 1} * n_beams + beam] = token;
        }
        const int node = n_nodes_used_ + round * spacing(n_beams) + beam;
        round > 0 ? grow(beam, next_, beam, node) : grow(beam, beams_, parents[beam], node);
        space.paths[row] = {path(next_, beam), next_.lengths[beam]};
        embed(space.matrix[row], token, next_.positions[beam] - 1);
      }
      run(token_stage_, 0, n_rows, stored, runner);
      predict(0, n_rows, position + round + 1, own_logits, runner);
    }
  });
  next_.count = n_beams;
  std::swap(beams_, next_);
  if (stored) n_nodes_used_ += (1 + n_greedy) * spacing(n_beams);
}

// Gives `beam` its parent's path, less any step that leaves the window, plus the new token's node.
void BeamEngine::grow(int beam, Beams& parents, int parent, int node) {
  const std::int64_t position = parents.positions[parent];
  int length = slot(position) - first_slot_seen(position);
  const int* seen = path(parents, parent) + parents.lengths[parent] - length;
  std::memmove(path(next_, beam), seen, length * sizeof(int));
  if (!is_value(position)) path(next_, beam)[length++] = node;
  next_.lengths[beam] = length;
  next_.positions[beam] = position + 1;
}

void BeamEngine::embed(float* row, int token, std::int64_t position) const {
  const Program& blocks = *program_.blocks;
  const std::size_t entry = position % per_step_ * n_bins() + token;
  std::copy_n(&program_.embeddings[entry * width_], width_, row);
  blocks.kernels.add(row, &program_.positions[position % blocks.context * width_], width_);
}

void BeamEngine::run(const SplitStage& parts, int first_row, int n_rows, bool stored,
                     const Runner& runner) const {
  const Workspace& space = workspaces_[runner.thread];
  const simd::Rows rows = space.matrix.from(first_row);
  const simd::Path* paths = &space.paths[first_row];
  const Segment all{0, 0, 0, 0, n_rows};
  for (const auto& part : parts) {
    if (const auto* stage = std::get_if<Stage>(&part)) {
      runner.run(*stage, rows, {&all, 1});
    } else if (const auto* append = std::get_if<Append>(&part)) {
      for (int row = 0; stored && row < n_rows; ++row) {
        const int node = paths[row].nodes[paths[row].length - 1];
        std::copy_n(rows[row] + append->keys.offset, width_, cache(append->cache, false)[node]);
        std::copy_n(rows[row] + append->values.offset, width_, cache(append->cache, true)[node]);
      }
    } else {
      const Attend& op = std::get<Attend>(part);
      program_.blocks->kernels.attend_paths(
          {cache(op.cache, false), cache(op.cache, true), rows.from(0, op.queries.offset),
           rows.from(0, op.target.offset), paths, n_rows, op.n_heads, width_ / op.n_heads,
           op.accumulate},
          space.scores);
    }
  }
}

// Runs the final stage on these rows, and writes the logits of the token at `position`.
void BeamEngine::predict(int first_row, int n_rows, std::int64_t position, float* logits,
                         const Runner& runner) const {
  run(final_stage_, first_row, n_rows, false, runner);
  const Program& blocks = *program_.blocks;
  const simd::PackedWeights& head = program_.heads[position % per_step_];
  const simd::Rows features =
      workspaces_[runner.thread].matrix.from(first_row, blocks.outputs.offset);
  blocks.kernels.linear(head, {features, {logits, n_bins()}, n_rows, simd::Activation::kIdentity},
                        0, head.n_panels());
}

}  // namespace fastdt
