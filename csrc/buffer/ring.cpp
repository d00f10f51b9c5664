#include "buffer/ring.h"

#include <numeric>

namespace fastdt::buffer {
namespace {

const Layout& checked(const Layout& layout, int64_t capacity, int64_t max_episodes) {
  layout.check();
  check_range("capacity", capacity, 1, kMaxSteps);
  check_range("max_episodes", max_episodes, 1, kMaxSteps);
  return layout;
}

}  // namespace

Ring::Ring(const Layout& layout, int64_t capacity, int64_t max_episodes)
    : layout_(checked(layout, capacity, max_episodes)),
      capacity_(capacity),
      max_episodes_(max_episodes),
      frames_(capacity, layout.frame_bytes()),
      actions_(capacity, layout.action_bytes()),
      rewards_(capacity, sizeof(float)),
      returns_to_go_(capacity, sizeof(float)),
      marks_(capacity / kMarkSteps + 2, sizeof(int64_t)) {}

void Ring::add(const PackedEpisodes& more) {
  reserve(more);
  int64_t step = 0;
  for (int64_t i = 0; i < std::ssize(more.lengths); ++i) {
    const int64_t length = more.lengths[i];
    while (steps() + length > capacity_ || std::ssize(episodes()) == max_episodes_) {
      episodes_.pop(1);
      ++evicted_;
      edges_.pop(layout_.observation_bytes());
    }
    frames_.write(end_, length, &more.frames[step * layout_.frame_bytes()]);
    actions_.write(end_, length, &more.actions[step * layout_.action_bytes()]);
    rewards_.write(end_, length, &more.rewards[step]);
    close_episode(more, i);
    step += length;
  }
}

void Ring::load(const PackedEpisodes& table, const StepFiles& files) {
  if (end_ != 0) refuse("only an unused buffer can be loaded into");
  const int64_t count = check_table(layout_, table, capacity_, 0);
  if (count > capacity_ || std::ssize(table.lengths) > max_episodes_) {
    refuse("its ", table.lengths.size(), " episodes of ", count, " steps do not fit the buffer");
  }
  frames_.load(files.frames, count);
  actions_.load(files.actions, count);
  rewards_.load(files.rewards, count);
  if (const BadValue bad = find_bad_reward({rewards_.at<float>(0), static_cast<size_t>(count)})) {
    refuse("rewards: row ", bad.row, " has ", bad.description);
  }
  reserve(table);
  for (int64_t i = 0; i < std::ssize(table.lengths); ++i) close_episode(table, i);
}

void Ring::reserve(const PackedEpisodes& table) {
  episodes_.reserve(table.lengths.size());
  edges_.reserve(table.edges.size());
}

// The episode's steps are already in place, from `end_` on.
void Ring::close_episode(const PackedEpisodes& table, int64_t index) {
  Episode episode{end_, table.lengths[index], 0.0, table.flags[index]};
  rewards_.for_each_run<float>(end_, episode.length, [&](float* rewards, int64_t n, int64_t) {
    episode.total = std::accumulate(rewards, rewards + n, episode.total);
  });
  write_returns(episode);
  const int64_t number = evicted_ + std::ssize(episodes());
  for (int64_t mark = (end_ + kMarkSteps - 1) / kMarkSteps;
       mark * kMarkSteps < end_ + episode.length; ++mark) {
    *marks_.at<int64_t>(mark) = number;
  }
  episodes_.push({&episode, 1});
  const int64_t edge_bytes = layout_.observation_bytes();
  edges_.push(table.edges.subspan(index * edge_bytes, edge_bytes));
  end_ += episode.length;
}

void Ring::write_returns(const Episode& episode) {
  const float* rewards = rewards_.at<float>(0);
  float* returns = returns_to_go_.at<float>(0);
  const auto [discount, delayed] = rule_;
  double later = delayed ? episode.total : 0;  // discounted return of the steps after this one
  int64_t row = (episode.start + episode.length) % capacity_;
  for (int64_t left = episode.length; left > 0; --left) {
    row = (row == 0 ? capacity_ : row) - 1;
    const double to_go = later + (delayed ? 0 : rewards[row]);
    returns[row] = static_cast<float>(to_go);
    later = discount * to_go;
  }
}

void Ring::set_return_rule(const ReturnRule& rule) {
  if (!(rule.discount >= 0 && rule.discount <= 1)) refuse("discount must be between 0 and 1");
  rule_ = rule;
  for (const Episode& episode : episodes()) write_returns(episode);
}

OwnedEpisodes Ring::copy(std::span<const int64_t> indices) const {
  int64_t count = 0;
  for (const int64_t index : indices) {
    check_range("an episode's index", index, 0, std::ssize(episodes()) - 1);
    count += episodes()[index].length;
    check_range("the number of steps to copy", count, 1, capacity_);
  }
  OwnedEpisodes copied;
  const auto gather = [&]<typename T>(const Column& column, int64_t width, std::vector<T>& to) {
    to.reserve(count * width);
    for (const int64_t index : indices) {
      const Episode& episode = episodes()[index];
      column.for_each_run<T>(episode.start, episode.length,
                             [&](T* rows, int64_t n, int64_t) { append(to, rows, n * width); });
    }
  };
  gather(frames_, layout_.frame_bytes(), copied.frames);
  gather(actions_, layout_.action_bytes(), copied.actions);
  gather(rewards_, 1, copied.rewards);
  for (const int64_t index : indices) {
    const Episode& episode = episodes()[index];
    copied.lengths.push_back(episode.length);
    copied.flags.push_back(episode.flags);
    append(copied.edges, edges_of(episode), layout_.observation_bytes());
  }
  return copied;
}

}  // namespace fastdt::buffer
