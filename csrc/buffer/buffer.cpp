#include "buffer/buffer.h"

#include <pthread.h>

#include <memory>
#include <set>

#include "buffer/random.h"

namespace fastdt::buffer {
namespace {

struct LiveBuffers {
  std::mutex mutex;
  std::set<Buffer*> all;
};

// Never destroyed, because a buffer may outlive static objects.
LiveBuffers& live = *new LiveBuffers;

}  // namespace

Buffer::Buffer(const Layout& layout, int64_t capacity, int64_t max_episodes, uint64_t seed)
    : ring_(layout, capacity, max_episodes),
      statistics_(layout),
      normalizer_(Normalization::from(layout, statistics_)),
      open_(layout, capacity, [this](const PackedEpisodes& episode) { add(episode, 0); }),
      next_seed_(seed) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  const std::lock_guard lock(live.mutex);
  live.all.insert(this);
}

Buffer::~Buffer() {
  const std::lock_guard lock(live.mutex);
  live.all.erase(this);
}

void Buffer::before_fork() {
  live.mutex.lock();
  for (Buffer* buffer : live.all) {
    buffer->open_mutex_.lock();
    buffer->writing().release();
    buffer->child_seed_ = buffer->spawn_seed();
  }
}

void Buffer::after_fork_in_parent() {
  for (Buffer* buffer : live.all) {
    buffer->mutex_.unlock();
    buffer->open_mutex_.unlock();
  }
  live.mutex.unlock();
}

void Buffer::after_fork_in_child() {
  for (Buffer* buffer : live.all) {
    // New locks, because the old ones may count waiting threads that the child does not have.
    std::construct_at(&buffer->turnstile_);
    std::construct_at(&buffer->mutex_);
    std::construct_at(&buffer->open_mutex_);
    buffer->next_seed_ = buffer->child_seed_;
  }
  live.mutex.unlock();
}

uint64_t Buffer::spawn_seed() { return Random(Random(next_seed_).next() + ++spawned_).next(); }

std::shared_lock<std::shared_mutex> Buffer::reading() const {
  const std::lock_guard turn(turnstile_);
  return std::shared_lock(mutex_);
}

std::unique_lock<std::shared_mutex> Buffer::writing() {
  const std::lock_guard turn(turnstile_);
  return std::unique_lock(mutex_);
}

void Buffer::set_statistics(Statistics statistics) {
  statistics_ = std::move(statistics);
  if (frozen_ || layout().images) return;
  normalizer_ = Normalizer(Normalization::from(layout(), statistics_));
}

void Buffer::add(const PackedEpisodes& episodes, int64_t first_number) {
  check_episodes(layout(), episodes, ring_.capacity(), first_number);
  Statistics merged(layout(), episodes);
  const auto lock = writing();
  with_steps([&] { ring_.add(episodes); });
  merged.merge(statistics_);
  set_statistics(std::move(merged));
}

void Buffer::start_episodes(std::span<const int64_t> env_ids,
                            std::span<const std::byte> observations) {
  const std::lock_guard lock(open_mutex_);
  open_.start(env_ids, observations);
}

void Buffer::add_steps(const EnvSteps& steps) {
  const std::lock_guard lock(open_mutex_);
  open_.add(steps);
}

void Buffer::truncate_open_episodes() {
  const std::lock_guard lock(open_mutex_);
  open_.truncate_all();
}

void Buffer::load(const PackedEpisodes& table, const StepFiles& files,
                  const Statistics& statistics) {
  statistics.check(layout());
  const auto lock = writing();
  if (files.frames.map && !file_) {
    file_.emplace(
        files.frames.descriptor,
        std::vector{ring_.frames().memory(), ring_.actions().memory(), ring_.rewards().memory()});
  }
  with_steps([&] { ring_.load(table, files); });
  set_statistics(statistics);
}

Buffer::State Buffer::state() {
  const std::lock_guard lock(open_mutex_);
  return {statistics(), open_.state(), next_seed_, spawned_};
}

void Buffer::restore(State state) {
  state.statistics.check(layout());
  const std::lock_guard open_lock(open_mutex_);
  open_.restore(std::move(state.unfinished));
  const auto lock = writing();
  set_statistics(std::move(state.statistics));
  next_seed_ = state.next_seed;
  spawned_ = state.spawned;
}

void Buffer::set_return_rule(const ReturnRule& rule) {
  const auto lock = writing();
  with_steps([&] { ring_.set_return_rule(rule); });
}

void Buffer::freeze(const Normalization& normalization) {
  normalization.check(layout());
  const auto lock = writing();
  normalizer_ = Normalizer(normalization);
  frozen_ = true;
}

PendingRewards Buffer::sample(const Request& request, std::optional<uint64_t> seed,
                              const Batch& batch) {
  if (!seed) seed = next_seed_.fetch_add(Random::kIncrement);
  const auto lock = reading();
  PendingRewards pending;
  with_steps([&] { pending = buffer::sample(ring_, normalizer_, request, *seed, batch); });
  return pending;
}

int64_t Buffer::steps() const {
  const auto lock = reading();
  return ring_.steps();
}

int64_t Buffer::episode_count() const {
  const auto lock = reading();
  return std::ssize(ring_.episodes());
}

std::vector<Episode> Buffer::episodes() const {
  const auto lock = reading();
  return {ring_.episodes().begin(), ring_.episodes().end()};
}

OwnedEpisodes Buffer::copy(std::span<const int64_t> indices) const {
  const auto lock = reading();
  OwnedEpisodes copied;
  with_steps([&] { copied = ring_.copy(indices); });
  return copied;
}

Statistics Buffer::statistics() const {
  const auto lock = reading();
  return statistics_;
}

Normalization Buffer::normalization() const {
  const auto lock = reading();
  return normalizer_.normalization();
}

}  // namespace fastdt::buffer
