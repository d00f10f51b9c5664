#include "engine/history.h"

#include <algorithm>
#include <cstring>

namespace fastdt {
namespace {

constexpr std::size_t kValueBytes[] = {sizeof(float), sizeof(double), sizeof(std::uint8_t)};

// Records are copied in atomic words, because a reader may be overtaken by the writer.
void store_words(std::uint64_t* target, const void* source, std::size_t n_bytes) {
  const auto store = [&](std::size_t offset, std::size_t size) {
    std::uint64_t word = 0;
    std::memcpy(&word, static_cast<const std::byte*>(source) + offset, size);
    std::atomic_ref(target[offset / 8]).store(word, std::memory_order_release);
  };
  std::size_t offset = 0;
  for (; offset + 8 <= n_bytes; offset += 8) store(offset, 8);
  if (offset < n_bytes) store(offset, n_bytes - offset);
}

void load_words(std::byte* target, std::uint64_t* source, std::size_t first, std::size_t end) {
  for (std::size_t offset = first; offset < end; offset += 8) {
    const std::uint64_t word = std::atomic_ref(source[offset / 8]).load(std::memory_order_acquire);
    std::memcpy(target + offset, &word, 8);
  }
}

}  // namespace

History::History(const EpisodeRules& rules, int num_envs)
    : n_kept(rules.history_steps),
      n_values_(rules.observation_size()),
      observation_offset_(sizeof(Header) + rules.n_actions * sizeof(double)),
      record_words_(observation_offset_ / sizeof(Word) + n_values_),
      records_([&] {
        // Images usually come as bytes, which leave most of each record untouched.
        const double n_records = (n_kept + 1.) * num_envs, bytes = record_words_ * sizeof(Word);
        const bool images = rules.observation_shape.size() >= 3;
        claim_memory(n_records * (images ? observation_offset_ + n_values_ : bytes) + 2 * bytes);
        return n_records * bytes;
      }()),
      cursors_(num_envs) {}

History::Word* History::record(int env, std::int64_t index) const {
  const std::size_t slot = index % (n_kept + 1);
  return static_cast<Word*>(records_.data()) + (slot * cursors_.size() + env) * record_words_;
}

void History::append(int env, const RawStep& step) {
  Cursor& cursor = cursors_[env];
  const std::int64_t index = cursor.end.load(std::memory_order_relaxed);
  const Header header{step.timestep, step.horizon,      std::uint32_t(step.observation.index()),
                      step.target,   step.return_to_go, step.reward};
  const auto* values = std::visit([](const void* any) { return any; }, step.observation);
  Word* words = record(env, index);
  store_words(words, &header, sizeof header);
  store_words(words + sizeof header / 8, step.last_action, observation_offset_ - sizeof header);
  store_words(words + observation_offset_ / 8, values, n_values_ * kValueBytes[header.value_type]);
  if (step.timestep == 0) cursor.episode_start.store(index, std::memory_order_release);
  cursor.end.store(index + 1, std::memory_order_release);
}

History::Range History::newest(int env, int n_steps) const {
  const std::int64_t start = cursors_[env].episode_start, end = cursors_[env].end;
  return {std::max(start, end - n_steps), end};
}

std::optional<RawStep> History::read(int env, std::int64_t index, Buffer& buffer) const {
  load_words(buffer.data(), record(env, index), 0, observation_offset_);
  load_words(buffer.data(), record(env, index), observation_offset_, record_bytes(buffer));
  if (cursors_[env].end > index + n_kept) return {};
  return view(buffer);
}

std::size_t History::record_bytes(const Buffer& buffer) const {
  const auto& header = *reinterpret_cast<const Header*>(buffer.data());
  return observation_offset_ + n_values_ * kValueBytes[header.value_type];
}

RawStep History::view(const Buffer& buffer) const {
  const auto& header = *reinterpret_cast<const Header*>(buffer.data());
  const void* values = buffer.data() + observation_offset_;
  const Observation as_each_type[] = {static_cast<const float*>(values),
                                      static_cast<const double*>(values),
                                      static_cast<const std::uint8_t*>(values)};
  return {header.timestep,
          header.horizon,
          header.target,
          header.return_to_go,
          header.reward,
          reinterpret_cast<const double*>(&header + 1),
          as_each_type[header.value_type]};
}

Bytes History::bytes_of(const Buffer& buffer) const {
  return {buffer.data(), record_bytes(buffer)};
}

RawStep History::step_from(Bytes bytes, Buffer& buffer) const {
  require_valid(bytes.size() >= sizeof(Header) && bytes.size() <= buffer.size(), "step");
  std::ranges::copy(bytes, buffer.begin());
  const auto& header = *reinterpret_cast<const Header*>(buffer.data());
  require_valid(header.value_type < std::size(kValueBytes) && record_bytes(buffer) == bytes.size(),
                "step");
  return view(buffer);
}

}  // namespace fastdt
