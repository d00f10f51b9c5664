#include "engine/step_windows.h"

#include <algorithm>
#include <stdexcept>

namespace fastdt {
namespace {

std::vector<Columns> token_inputs(int n_actions, int state_size, int per_step) {
  if (per_step != 2 && per_step != 3) throw std::invalid_argument("a step has two or three tokens");
  std::vector<Columns> inputs{{0, n_actions}, {n_actions, 1}, {n_actions + 1, state_size}};
  if (per_step == 2) inputs.erase(inputs.begin() + 1);
  return inputs;
}

}  // namespace

StepWindows::StepWindows(std::unique_ptr<const Program> program, int n_actions, int n_threads)
    : n_actions(std::clamp(n_actions, 0, program->n_inputs)),
      state_size(program->n_inputs - this->n_actions - 1),
      per_step(program->tokens_per_step()),
      engine(std::move(program), token_inputs(this->n_actions, state_size, per_step), n_threads) {
  for (const Stage* stage : {&engine.program().token, &engine.program().window}) {
    for (const Op& op : stage->ops) {
      using enum PositionIndex;
      const auto* add = std::get_if<AddPosition>(&op);
      if (add && (add->index == kTimestep || add->index == kNewestTimestep)) {
        n_timesteps_ = add->table.size() / add->target.width;
      }
    }
  }
}

bool StepWindows::run(const WindowBatch& call) {
  if (per_step == 2 && call.selection.returns) return false;
  timesteps_read_ = {n_timesteps_, 0};
  windows_.resize(call.n_rows);
  for (int row = 0; row < call.n_rows; ++row) {
    if (!gather(call, row, windows_[row])) return false;
  }
  return engine.run(windows_, [&](int row) { write_outputs(call, row); });
}

// Lists the tokens of a row's real steps. No real token attends to padding, so it is left out.
bool StepWindows::gather(const WindowBatch& call, int row, std::vector<GivenToken>& tokens) {
  const OutputSelection selection = call.selection;
  tokens.clear();
  const std::ptrdiff_t first = std::ptrdiff_t{row} * call.n_steps, end = first + call.n_steps;
  for (std::ptrdiff_t i = first; i < end; ++i) {
    const std::int64_t timestep = n_timesteps_ ? (call.timesteps ? call.timesteps[i] : -1) : 0;
    if (timestep < 0 || timestep >= std::max<std::int64_t>(n_timesteps_, 1)) return false;
    const float mask = call.mask ? call.mask[i] : 1;
    if (mask == 0 && !(selection.newest_only && i == end - 1)) continue;
    if (mask != 1) return false;
    timesteps_read_ = {std::min(timesteps_read_.first, timestep),
                       std::max(timesteps_read_.second, timestep + 1)};
    const auto add = [&](int kind, const float* values, std::size_t size, bool selected) {
      const bool wanted = selected && (!selection.newest_only || i == end - 1);
      tokens.push_back({kind, {values + i * size, size}, timestep, wanted});
    };
    if (per_step == 3) add(1, call.returns, 1, selection.returns);
    add(per_step - 1, call.states, state_size, true);
    add(0, call.actions, n_actions, selection.actions);
  }
  if (!selection.actions && !tokens.empty()) tokens.pop_back();  // nothing attends to it
  return true;
}

void StepWindows::write_outputs(const WindowBatch& call, int row) const {
  const OutputSelection selection = call.selection;
  const int width = engine.program().outputs.width, first_read = per_step - 2 - selection.returns;
  const std::ptrdiff_t size = selection.per_step() * width;
  const int n_real = (windows_[row].size() + per_step - 1) / per_step;
  const int n_written = selection.newest_only ? 1 : call.n_steps;
  float* target = call.outputs + row * size * n_written;
  const std::ptrdiff_t end = (row + std::ptrdiff_t{1}) * call.n_steps;
  for (int i = 0, step = selection.newest_only ? n_real - 1 : 0; i < n_written; ++i) {
    if ((call.mask && call.mask[end - n_written + i] == 0) || step == n_real) {
      std::fill_n(target + i * size, size, 0.f);
    } else {
      std::copy_n(engine.output(row, step++ * per_step + first_read), size, target + i * size);
    }
  }
}

}  // namespace fastdt
