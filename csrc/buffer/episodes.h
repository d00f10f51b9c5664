// The shape of a buffer's steps, and the packed form in which episodes enter and leave it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace fastdt::buffer {

inline constexpr int64_t kMaxSteps = int64_t{1} << 36;
inline constexpr int64_t kMaxValues = int64_t{1} << 24;  // in one observation or action
inline constexpr float kMaxReward = 1e27f;               // so that no return overflows a float

// Throws the error that Python sees as a ValueError, with the parts joined as its message.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::string message;
  const auto append = [&]<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      message += std::to_string(part);
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw std::invalid_argument(message);
}

inline void check_range(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest) {
    refuse(name, " must be between ", lowest, " and ", highest, ", not ", value);
  }
}

inline void check_size(const char* name, size_t size, int64_t expected) {
  if (size != static_cast<size_t>(expected)) refuse(name, " has size ", size, ", not ", expected);
}

struct Columns {
  int64_t first, count;
};

struct Choices {
  int32_t lowest, highest;
};

// An observation is its `frame_stack` newest frames, oldest first. A vector is a single frame.
struct Layout {
  int64_t frame_size;
  int64_t frame_stack;
  bool images;  // uint8 rather than float32
  int64_t action_size;
  // [action] if actions are discrete, and so int32 rather than float32.
  std::vector<Choices> choices = {};
  // The columns of a float32 observation that are stored as uint8, in order. Such a frame holds
  // its floats, then its pixels, then zeros up to a multiple of 4 bytes.
  std::vector<Columns> pixels = {};

  bool discrete() const { return !choices.empty(); }
  int64_t observation_size() const { return frame_size * frame_stack; }
  int64_t floats() const { return images ? 0 : floats_before(frame_size); }  // in a frame
  int64_t frame_bytes() const {
    return images ? frame_size : (3 * floats() + frame_size + 3) / 4 * 4;
  }
  int64_t observation_bytes() const { return frame_bytes() * frame_stack; }
  int64_t action_bytes() const { return action_size * 4; }
  void check() const;

  // These convert between an observation's columns and the floats of its frame.
  int64_t floats_before(int64_t column) const {
    int64_t count = column;
    for (const Columns& run : pixels)
      count -= std::clamp<int64_t>(column - run.first, 0, run.count);
    return count;
  }
  int64_t column_of_float(int64_t index) const {
    for (const Columns& run : pixels) index += run.first <= index ? run.count : 0;
    return index;
  }
};

enum Flag : uint8_t {
  kTerminated = 1,  // otherwise truncated
  kHasFinal = 2,    // the observation after the last step is known
};

// Episodes laid end to end, in borrowed memory.
struct PackedEpisodes {
  std::span<const int64_t> lengths;    // [episodes]
  std::span<const uint8_t> flags;      // [episodes]
  std::span<const std::byte> edges;    // [episodes, frame_stack, frame], see below
  std::span<const std::byte> frames;   // [steps, frame]: the newest of each observation
  std::span<const std::byte> actions;  // [steps, action]
  std::span<const float> rewards;      // [steps]
};
// An episode's edges are the frames that belong to no step: the older frames of its first
// observation, then the newest of its final one (of its last step's, if that is not known).

struct OwnedEpisodes {
  std::vector<int64_t> lengths;
  std::vector<uint8_t> flags;
  std::vector<std::byte> edges, frames, actions;
  std::vector<float> rewards;

  PackedEpisodes view() const { return {lengths, flags, edges, frames, actions, rewards}; }
};

template <typename T>
void append(std::vector<T>& values, const T* more, int64_t count) {
  values.insert(values.end(), more, more + count);
}

template <typename T>
std::span<const T> view_as(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// The floats of these frames, side by side. If pixels lie between them, they are copied to `spare`.
std::span<const float> floats_of(const Layout& layout, std::span<const std::byte> frames,
                                 std::vector<float>& spare);

// Checks `lengths`, `flags` and the size of `edges`, and returns the number of steps.
// Messages count episodes from `first_number`.
int64_t check_table(const Layout& layout, const PackedEpisodes& episodes, int64_t capacity,
                    int64_t first_number);

// Also checks the sizes of the other arrays, and every value.
void check_episodes(const Layout& layout, const PackedEpisodes& episodes, int64_t capacity,
                    int64_t first_number);

// The first value that a buffer cannot hold, if there is one.
struct BadValue {
  int64_t row = -1;
  std::string description;
  explicit operator bool() const { return row >= 0; }
};
BadValue find_bad_frame(const Layout& layout, std::span<const std::byte> frames);
BadValue find_bad_action(const Layout& layout, std::span<const std::byte> actions);
BadValue find_bad_reward(std::span<const float> rewards);

}  // namespace fastdt::buffer
