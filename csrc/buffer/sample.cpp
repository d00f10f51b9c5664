#include "buffer/sample.h"

#include <cstring>

namespace fastdt::buffer {
namespace {

class BatchWriter {
 public:
  BatchWriter(const Ring& ring, const Normalizer& normalizer, const Request& request,
              const Batch& batch)
      : ring_(ring),
        layout_(ring.layout()),
        normalizer_(normalizer),
        request_(request),
        batch_(batch),
        value_bytes_(layout_.images && !request.normalize ? 1 : 4),
        observation_bytes_(layout_.observation_size() * value_bytes_),
        action_bytes_(layout_.action_size * (layout_.discrete() ? 8 : 4)),
        return_factor_(request.normalize ? 1 / normalizer.normalization().return_scale : 1) {
    check();
    if (request.hindsight) relabeller_.emplace(ring, request, return_factor_);
  }

  // Prefetches one cache line of each array, so that its page is in the TLB before the other lines
  // are requested.
  void prefetch_pages(const Window& window) const {
    const int64_t position = position_of(window);
    prefetch_line(ring_.frames().at(position));
    prefetch_line(ring_.actions().at(position));
    prefetch_line(ring_.rewards().at(position));
    if (!request_.transitions) prefetch_line(ring_.returns_to_go().at(position));
  }

  void prefetch(const Window& window) const {
    const int64_t position = position_of(window);
    ring_.frames().prefetch(position, window.steps + request_.transitions);
    ring_.actions().prefetch(position, window.steps);
    ring_.rewards().prefetch(position, window.steps);
    if (!request_.transitions) ring_.returns_to_go().prefetch(position, window.steps);
    if (window.goal >= 0) prefetch_line(relabeller_->goal(window));
  }

  void write(Window window, int64_t row) {
    if (window.goal >= 0) relabeller_->end_at_goal(window);
    if (request_.max_horizon == 0) window.deadline = std::min(window.deadline, window.end);

    const int64_t padding = request_.context - window.steps, first_slot = row * request_.context;
    const int64_t slot = first_slot + (request_.pad_left ? padding : 0);
    if (padding > 0) clear(request_.pad_left ? first_slot : slot + window.steps, padding);

    const int64_t position = position_of(window);
    write_observations(window, window.first, &batch_.observations[slot * observation_bytes_]);
    write_actions(position, window.steps, &batch_.actions[slot * action_bytes_]);
    if (window.goal >= 0) {
      relabeller_->write_rewards(window, slot, batch_);
    } else {
      write_rewards(window, position, slot);
    }
    for (int64_t i = 0; i < window.steps; ++i) {
      batch_.horizons[slot + i] = window.deadline - window.first - i;
    }
    if (request_.transitions) {
      const bool last = window.first + 1 == window.end;
      write_observations(window, window.first + 1,
                         &batch_.next_observations[slot * observation_bytes_]);
      batch_.terminated[slot] = last && window.terminated;
      batch_.truncated[slot] = last && !window.terminated;
    } else {
      for (int64_t i = 0; i < window.steps; ++i) batch_.timesteps[slot + i] = window.first + i;
      std::memset(&batch_.mask[slot], 1, window.steps);
    }
  }

  PendingRewards take_pending() {
    return relabeller_ ? relabeller_->take_pending() : PendingRewards{};
  }

 private:
  int64_t position_of(const Window& window) const {
    return (window.episode->start + window.first) % ring_.capacity();
  }

  void check() const {
    check_range("context", request_.context, 1, request_.transitions ? 1 : kMaxSlots);
    check_range("batch_size", request_.batch_size, 1, kMaxSlots / request_.context);
    check_range("max_horizon", request_.max_horizon, 0, kMaxSteps);
    const int64_t slots = request_.slots();
    const int64_t transitions = request_.transitions ? slots : 0, windows = slots - transitions;
    check_size("observations", batch_.observations.size(), slots * observation_bytes_);
    check_size("actions", batch_.actions.size(), slots * action_bytes_);
    check_size("rewards", batch_.rewards.size(), slots);
    check_size("horizons", batch_.horizons.size(), slots);
    check_size("returns_to_go", batch_.returns_to_go.size(), windows);
    check_size("timesteps", batch_.timesteps.size(), windows);
    check_size("mask", batch_.mask.size(), windows);
    check_size("next_observations", batch_.next_observations.size(),
               transitions * observation_bytes_);
    check_size("terminated", batch_.terminated.size(), transitions);
    check_size("truncated", batch_.truncated.size(), transitions);
  }

  void clear(int64_t slot, int64_t count) const {
    const auto zero = [&](auto array, int64_t width) {
      std::memset(&array[slot * width], 0, count * width * sizeof(array[0]));
    };
    zero(batch_.observations, observation_bytes_);
    zero(batch_.actions, action_bytes_);
    zero(batch_.rewards, 1), zero(batch_.returns_to_go, 1);
    zero(batch_.timesteps, 1), zero(batch_.horizons, 1), zero(batch_.mask, 1);
  }

  // Copies values that begin at an observation's `column`, normalising them if asked to.
  void convert(const void* values, int64_t count, int64_t column, std::byte* target) const {
    float* floats = reinterpret_cast<float*>(target);
    if (!request_.normalize) {
      std::memcpy(target, values, count * value_bytes_);
    } else if (layout_.images) {
      normalizer_.apply(static_cast<const uint8_t*>(values), count, column, floats);
    } else {
      normalizer_.apply(static_cast<const float*>(values), count, column, floats);
    }
  }

  // Puts a frame's floats and pixels back in their columns, as floats.
  void convert_mixed(const std::byte* frame, std::byte* target) const {
    const auto* floats = reinterpret_cast<const float*>(frame);
    const auto* pixels = reinterpret_cast<const uint8_t*>(floats + layout_.floats());
    int64_t column = 0;
    const auto convert_floats_until = [&](int64_t end) {
      convert(floats, end - column, column, target + 4 * column);
      floats += end - column;
    };
    for (const Columns& run : layout_.pixels) {
      convert_floats_until(run.first);
      float* converted = reinterpret_cast<float*>(target) + run.first;
      if (request_.normalize) {
        normalizer_.apply(pixels, run.count, run.first, converted);
      } else {
        std::copy_n(pixels, run.count, converted);
      }
      pixels += run.count, column = run.first + run.count;
    }
    convert_floats_until(layout_.frame_size);
  }

  void write_observations(const Window& window, int64_t first, std::byte* target) const {
    const Episode& episode = *window.episode;
    const int64_t stack = layout_.frame_stack, size = layout_.frame_size;
    const bool mixed = !layout_.pixels.empty();
    if (stack == 1 && !mixed && first + window.steps <= episode.length) {
      ring_.frames().for_each_run(episode.start + first, window.steps,
                                  [&](const std::byte* rows, int64_t n, int64_t before) {
                                    convert(rows, n * size, 0,
                                            target + before * observation_bytes_);
                                  });
    } else {
      for (int64_t i = 0; i < window.steps; ++i) {
        // An unknown final observation is a repeat of the last known one.
        const int64_t step = std::min(first + i, episode.length - !(episode.flags & kHasFinal));
        if (mixed) {
          convert_mixed(ring_.frame(episode, step), target + i * observation_bytes_);
          continue;
        }
        for (int64_t k = 0; k < stack; ++k) {
          convert(ring_.frame(episode, step + k + 1 - stack), size, k * size,
                  target + (i * stack + k) * size * value_bytes_);
        }
      }
    }
    if (window.goal < 0) return;
    const int64_t column = request_.hindsight->desired_column;
    for (int64_t i = 0; i < window.steps; ++i) {
      convert(relabeller_->goal(window), request_.hindsight->goal_size, column,
              target + i * observation_bytes_ + column * value_bytes_);
    }
  }

  void write_actions(int64_t position, int64_t steps, std::byte* target) const {
    ring_.actions().for_each_run(position, steps, [&](std::byte* rows, int64_t n, int64_t before) {
      std::byte* first = target + before * action_bytes_;
      if (layout_.discrete()) {
        std::copy_n(reinterpret_cast<int32_t*>(rows), n * layout_.action_size,
                    reinterpret_cast<int64_t*>(first));
      } else {
        std::memcpy(first, rows, n * action_bytes_);
      }
    });
  }

  void write_rewards(const Window& window, int64_t position, int64_t slot) const {
    float* rewards = &batch_.rewards[slot];
    const auto copy_scaled = [&](const Column& column, float factor, float* target) {
      column.for_each_run<float>(position, window.steps,
                                 [&](float* run, int64_t n, int64_t before) {
                                   for (int64_t i = 0; i < n; ++i)
                                     target[before + i] = run[i] * factor;
                                 });
    };
    if (ring_.return_rule().delayed) {
      std::fill_n(rewards, window.steps, 0.0f);
      if (window.first + window.steps == window.episode->length) {
        rewards[window.steps - 1] = static_cast<float>(window.episode->total);
      }
    } else {
      copy_scaled(ring_.rewards(), 1, rewards);
    }
    if (request_.transitions) return;
    copy_scaled(ring_.returns_to_go(), return_factor_, &batch_.returns_to_go[slot]);
  }

  const Ring& ring_;
  const Layout layout_;
  const Normalizer& normalizer_;
  const Request request_;
  const Batch batch_;
  const int64_t value_bytes_, observation_bytes_, action_bytes_;  // in the batch
  const double return_factor_;
  std::optional<Relabeller> relabeller_;
};

}  // namespace

PendingRewards sample(const Ring& ring, const Normalizer& normalizer, const Request& request,
                      uint64_t seed, const Batch& batch) {
  BatchWriter writer(ring, normalizer, request, batch);
  const std::vector<Window> windows = draw_windows(ring, request, seed);
  // Waiting for memory is most of the cost, so later windows load while this one is copied.
  const int64_t rows = std::ssize(windows), ahead = request.context < 8 ? 16 : 4;
  const auto is_row = [rows](int64_t row) { return row >= 0 && row < rows; };
  vectorized([&] {
    for (int64_t row = -2 * ahead; row < rows; ++row) {
      if (is_row(row + 2 * ahead)) writer.prefetch_pages(windows[row + 2 * ahead]);
      if (is_row(row + ahead)) writer.prefetch(windows[row + ahead]);
      if (is_row(row)) writer.write(windows[row], row);
    }
  });
  return writer.take_pending();
}

}  // namespace fastdt::buffer
