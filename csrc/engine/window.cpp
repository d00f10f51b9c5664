#include "engine/window.h"

#include <algorithm>
#include <cstring>

namespace fastdt {
namespace {

// If a window does not advance for more calls than this, a new episode has begun.
constexpr int kMostCallsPerStep = 4;

}  // namespace

CachedWindow::CachedWindow(const Program& program, std::span<std::int64_t> timesteps)
    : outputs(program.n_slots()),
      program_(&program),
      timesteps_(timesteps),
      tokens_(program.n_slots()),
      advance_{.full_length = program.n_slots()} {
  for (int slot = 0; Token& token : tokens_) token.slot = slot++;
}

bool CachedWindow::holds(int index, const GivenToken& given) const {
  if (index >= n_tokens_ || tokens_[index].kind != given.kind) return false;
  const Token& token = tokens_[index];
  if (program_->reads(PositionIndex::kTimestep) && token.timestep != given.timestep) return false;
  return std::memcmp(token.input.data(), given.input.data(), given.input.size_bytes()) == 0;
}

// Returns the index of the first given token, from `from` on, that differs from the stored token
// `shift` places later.
int CachedWindow::n_matching(std::span<const GivenToken> given, int from, int shift) const {
  while (from < std::ssize(given) && holds(from + shift, given[from])) ++from;
  return from;
}

void CachedWindow::keep_cached(int n_tokens) {
  n_cached = std::min(n_cached, program_->group_start(n_tokens));
}

void CachedWindow::drop(int first, int count) {
  std::rotate(&tokens_[first], &tokens_[first] + count, tokens_.data() + n_tokens_);
  n_tokens_ -= count;
  keep_cached(first);
}

// Notes that the window will have `n_tokens`, of which it may hold only the first so far.
void CachedWindow::end_at(int n_tokens, std::int64_t newest) {
  const int per_step = program_->tokens_per_step(), n_steps = (n_tokens + per_step - 1) / per_step;
  if ((program_->reads(PositionIndex::kSlotFromEnd) && n_steps != n_steps_) ||
      (program_->reads(PositionIndex::kNewestTimestep) && newest != newest_)) {
    n_cached = 0;
  }
  for (int i = 0; i < n_tokens_; i += per_step) timesteps_[i / per_step] = tokens_[i].timestep;
  n_steps_ = n_steps;
  timesteps_[n_steps - 1] = newest_ = newest;
}

// Returns whether the given window is the stored one, a step later. If it slid, so do the stored
// tokens, which then keep their embeddings.
bool CachedWindow::follow_advance(std::span<const GivenToken> given) {
  const int n_same = n_matching(given, 0, 0), n_added = given.size() - n_tokens_;
  if (predicted_ && n_same == n_tokens_) return true;
  if (!predicted_ && n_added > 0 && n_same > 0 && n_same >= n_tokens_ - n_added) {
    advance_.size = n_added;
    advance_.n_placeholders = n_tokens_ - n_same;
    return true;
  }
  // After a prediction that the window would still grow, its placeholders are already gone.
  const int n_gone = predicted_ ? advance_.n_placeholders : 0;
  if (n_added != n_gone) return false;
  for (int size = 1; n_same + size < n_tokens_; ++size) {
    const int end = n_matching(given, n_same, size), n_unmatched = n_tokens_ - end - size;
    if (end == n_same || n_unmatched >= size) continue;
    int first = n_same;  // equal tokens may have hidden where the slide begins
    while (first > 0 && holds(first - 1 + size, given[first - 1])) --first;
    advance_ = {size, n_unmatched + n_gone, first, int(given.size())};
    drop(n_same, size);
    return true;
  }
  return false;
}

void CachedWindow::update(std::span<const GivenToken> given, std::vector<int>& changed) {
  if (follow_advance(given)) {
    const bool regular = calls_since_advance_ >= 0 && calls_since_advance_ < kMostCallsPerStep;
    calls_per_step_ = regular ? calls_since_advance_ + 1 : 1;
    calls_since_advance_ = 0;
  } else if (calls_since_advance_ >= 0 && ++calls_since_advance_ == kMostCallsPerStep) {
    calls_since_advance_ = -1;
  }

  for (int index = 0; const GivenToken& token : given) {
    if (!holds(index, token)) {
      tokens_[index].kind = token.kind;
      tokens_[index].input.assign(token.input.begin(), token.input.end());
      changed.push_back(index);
      keep_cached(index);
    }
    tokens_[index].timestep = token.timestep;
    outputs[index].wanted = token.wanted;
    if (token.wanted && !outputs[index].computed) keep_cached(index);
    ++index;
  }
  keep_cached(n_tokens_ = given.size());
  predicted_ = false;
  end_at(n_tokens_, given.back().timestep);
  // Some codebases stop counting timesteps at the last row of their position table.
  if (calls_since_advance_ <= 0) counts_up_ = newest_ != last_newest_;
  last_newest_ = newest_;
}

void CachedWindow::predict_next() {
  const auto [size, n_placeholders, first_dropped, full_length] = advance_;
  const bool slides = n_tokens_ == full_length || n_tokens_ + size > program_->n_slots();
  const int n_next = slides ? n_tokens_ : n_tokens_ + size;
  if (calls_since_advance_ != calls_per_step_ - 1) return;
  if (n_tokens_ - n_placeholders < first_dropped + size) return;
  keep_cached(n_tokens_ -= n_placeholders);
  if (slides) drop(first_dropped, size);
  predicted_ = true;
  end_at(n_next, newest_ + counts_up_);
}

}  // namespace fastdt
