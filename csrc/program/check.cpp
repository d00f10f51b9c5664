// The conditions under which a program stays within its buffers.
#include <algorithm>
#include <cmath>

#include "program/program.h"
#include "program/require.h"

namespace fastdt {
namespace {

constexpr int kMaxWidth = 1 << 30, kMaxSteps = 1 << 20;

struct OpChecker {
  const Program& program;
  const Stage& stage;

  void fits(Columns columns) const {
    require_valid(columns.offset >= 0 && columns.width > 0 && columns.width <= stage.width &&
                      columns.offset <= stage.width - columns.width,
                  "columns");
  }
  void fits(Columns columns, std::int64_t width) const {
    fits(columns);
    require_valid(columns.width == width, "operand width");
  }
  static void apart(Columns a, Columns b) {
    require_valid(a.offset + a.width <= b.offset || b.offset + b.width <= a.offset, "overlap");
  }
  static void apart_or_same(Columns a, Columns b) {
    if (a.offset != b.offset) apart(a, b);
  }
  bool has_every_token() const { return &stage == &program.token || &stage == &program.window; }
  // The other indices change when the window moves, and the first two stages do not run again.
  void known(PositionIndex index) const {
    const bool runs_once = &stage == &program.encode || &stage == &program.token;
    require_valid(!runs_once || index == PositionIndex::kTimestep, "position");
  }
  void map_rows(Columns source, Columns target) const {
    fits(source);
    fits(target);
    apart(source, target);
  }
  const CacheShape& cache(int index) const {
    require_valid(&stage != &program.encode && index >= 0 && index < std::ssize(program.caches),
                  "cache");
    return program.caches[index];
  }

  void operator()(const Linear& op) const {
    require_valid(!op.groups.empty(), "weight");
    fits(op.source, std::ssize(op.groups) * op.groups[0].inputs);
    fits(op.target, std::ssize(op.groups) * op.groups[0].outputs);
    apart(op.source, op.target);
    require_valid(!op.accumulate || op.activation == simd::Activation::kIdentity, "activation");
  }
  void operator()(const Conv& op) const {
    fits(op.source);
    fits(op.target, std::ssize(op.origins) * op.weights.outputs);
    apart(op.source, op.target);
    require_valid(std::ssize(op.runs) * op.run_length == op.weights.inputs, "patch size");
    const auto origin = std::ranges::minmax(op.origins), run = std::ranges::minmax(op.runs);
    require_valid(origin.min >= 0 && run.min >= 0 &&
                      std::int64_t{origin.max} + run.max + op.run_length <= op.source.width,
                  "patch");
  }
  void operator()(const Norm& op) const {
    fits(op.source);
    fits(op.target, op.source.width);
    apart_or_same(op.source, op.target);
    require_valid(op.gain.size() == op.bias.size(), "norm");
    if (!op.gain.empty()) fits(op.target, op.gain.size());
  }
  void operator()(const Activate& op) const { fits(op.target); }
  void operator()(const Copy& op) const {
    fits(op.source);
    fits(op.target, op.source.width);
    apart(op.source, op.target);
  }
  void operator()(const AddPosition& op) const {
    require_valid(has_every_token(), "stage for positions");
    known(op.index);
    fits(op.target);
    require_valid(std::ssize(op.table) >= op.target.width, "table");
  }
  void operator()(const Append& op) const {
    // Padding enters after the token stage, so it would be missing from the cache.
    require_valid(has_every_token() && (program.padding.empty() || &stage == &program.window),
                  "append");
    fits(op.keys, std::int64_t{cache(op.cache).n_heads} * cache(op.cache).head_size);
    fits(op.values, op.keys.width);
  }
  void operator()(const Attend& op) const {
    const auto& [n_heads, head_size, reaches] = cache(op.cache);
    require_valid(n_heads == 1 || n_heads == op.n_heads, "head count");
    fits(op.queries, std::int64_t{op.n_heads} * head_size);
    fits(op.target, op.queries.width);
    apart(op.queries, op.target);
    require_valid(reaches.empty() || !op.distances.empty(), "reaches");
    if (!op.slot_bias.empty()) {
      const double n_tables = op.slot_bias.size() / std::pow(program.n_slots(), 2);
      require_valid(n_tables == 1 || n_tables == op.n_heads, "slot bias");
      require_valid(!program.sliding && op.distances.empty() && &stage != &program.token,
                    "slot bias");
    }
    require_valid(op.slot_scale.empty() || op.slot_scale.size() == op.slot_bias.size(),
                  "slot scale");
    if (op.distances.empty()) return;
    require_valid(n_heads == op.n_heads && std::ssize(op.distances) == n_heads, "distances");
    for (int head = 0; head < n_heads; ++head) {
      require_valid(op.distances[head].count == program.reach(op.cache, head), "distances");
    }
  }
  void operator()(const Gate& op) const {
    for (const Columns columns : {op.gate, op.source, op.target}) fits(columns, op.gate.width);
    for (const Columns columns : {op.gate, op.source}) apart_or_same(columns, op.target);
  }
  void operator()(const Carry& op) const {
    require_valid(&stage == &program.final, "carry");
    fits(op.state);
  }
  void operator()(const Elementwise& op) const {
    fits(op.source);
    fits(op.target, op.source.width);
    apart_or_same(op.source, op.target);
    require_valid(!op.steps.empty(), "steps");
    for (const auto& [function, operand, constant] : op.steps) {
      require_valid(operand.has_value() + !constant.empty() == simd::is_binary(function),
                    "operand");
      const std::int64_t width = operand ? operand->width : constant.size();
      require_valid(width <= 1 || width == op.target.width, "operand width");
      if (operand) map_rows(*operand, op.target);
    }
  }
  void operator()(const Reduce& op) const {
    map_rows(op.source, op.target);
    require_valid(op.source.width % op.target.width == 0, "groups");
  }
  void operator()(const Gather& op) const {
    map_rows(op.source, op.target);
    fits(op.target, op.indices.size());
    fits(op.target, op.fill.size());
    for (const int index : op.indices)
      require_valid(index >= -1 && index < op.source.width, "index");
  }
  void operator()(const Lookup& op) const {
    map_rows(op.source, op.target);
    require_valid(op.source.width == 1 && std::ssize(op.table) >= op.target.width, "table");
  }
  void operator()(const Position& op) const {
    known(op.index);
    fits(op.target, 1);
  }
  void operator()(const Delay& op) const {
    require_valid(&stage == &program.window && op.distance >= 1, "delay");
    map_rows(op.source, op.target);
    fits(op.target, op.source.width);
  }
  void operator()(const Scan& op) const {
    require_valid(&stage == &program.window, "stage for a scan");
    for (const Columns operand : {op.decay, op.source}) {
      map_rows(operand, op.target);
      fits(op.target, operand.width);
    }
  }
};

}  // namespace

void Program::check() const {
  require_valid(
      n_action_tokens >= 0 && n_action_tokens < std::ssize(tokens) && tokens.size() <= kPassRows,
      "token count");
  require_valid(context >= 1 && context <= window_steps && window_steps <= kMaxSteps, "context");
  for (const auto& [n_heads, head_size, reaches] : caches) {
    require_valid(reaches.empty() || (sliding && std::ssize(reaches) == n_heads), "reaches");
    for (const int n : reaches) require_valid(n >= 1 && n <= n_slots(), "reach");
    require_valid(n_heads > 0 && head_size > 0 && n_heads <= kMaxWidth / head_size, "cache shape");
  }
  for (const Stage* stage : {&encode, &token, &window, &final}) {
    require_valid(stage->width > 0 && stage->width <= kMaxWidth, "stage width");
    for (const Op& op : stage->ops) std::visit(OpChecker{*this, *stage}, op);
  }
  const OpChecker in_encode{*this, encode}, in_token{*this, token}, in_final{*this, final};
  in_encode.fits({0, n_inputs});
  for (const Columns columns : tokens) {
    in_encode.fits(columns);
    in_token.fits({0, columns.width});
  }
  require_valid(window.width == token.width && n_kept >= 0 && n_kept <= token.width,
                "kept columns");
  require_valid(!sliding || window.ops.empty(), "window stage");
  require_valid(
      padding.size() == tokens.size() * n_kept || (padding.empty() && window_steps == context),
      "padding");
  in_token.fits({0, n_carried});
  in_final.fits({0, n_carried});
  in_final.fits(outputs);
  require_valid(!prefix || !padding.empty(), "prefix");
}

}  // namespace fastdt
