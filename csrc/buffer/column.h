// One array of the ring: a fixed number of rows, of which only those written take memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "buffer/hardware.h"

namespace fastdt::buffer {

struct FileRange {
  int descriptor;
  int64_t offset;
  bool map;  // page it in on demand rather than read it now
};

// A position may exceed the number of rows, and wraps round: its row is `position % rows`.
class Column {
 public:
  Column(int64_t rows, int64_t row_bytes);
  Column(const Column&) = delete;
  Column& operator=(const Column&) = delete;
  ~Column();

  std::span<const std::byte> memory() const { return {mapping_, mapping_bytes_}; }

  // Takes the first `count` rows from a file, which later writes do not change.
  void load(const FileRange& file, int64_t count);
  void write(int64_t position, int64_t count, const void* source);

  template <typename T = std::byte>
  T* at(int64_t position) const {
    if (position >= rows_) position = position < 2 * rows_ ? position - rows_ : position % rows_;
    return reinterpret_cast<T*>(data_ + position * row_bytes_);
  }

  // Calls `visit(rows, count, rows before these)` once, or twice if the range wraps.
  template <typename T = std::byte, typename Visit>
  void for_each_run(int64_t position, int64_t count, Visit visit) const {
    const int64_t row = position < rows_ ? position : position % rows_;
    const int64_t before_wrap = std::min(count, rows_ - row);
    visit(at<T>(row), before_wrap, int64_t{0});
    if (before_wrap < count) visit(at<T>(0), count - before_wrap, before_wrap);
  }

  // Prefetches the start of a range. The hardware prefetcher takes over for the rest of a long one.
  void prefetch(int64_t position, int64_t count) const {
    const std::byte* first = at(position);
    const int64_t bytes = std::min<int64_t>({count * row_bytes_, kPrefetchBytes, end() - first});
    for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch_line(first + i);
    prefetch_line(first + bytes - 1);
  }

 private:
  static constexpr int64_t kCacheLine = 64;
  static constexpr int64_t kPrefetchBytes = 2048;

  const std::byte* end() const { return data_ + rows_ * row_bytes_; }

  int64_t rows_, row_bytes_;
  size_t mapping_bytes_;
  std::byte* mapping_;
  std::byte* data_;
};

}  // namespace fastdt::buffer
