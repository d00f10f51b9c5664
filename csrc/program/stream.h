// The basic types of fastdt/compiler/binary.py, read from bytes that nobody has checked.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "program/require.h"

namespace fastdt {

using Bytes = std::span<const std::byte>;

static_assert(std::endian::native == std::endian::little);

inline constexpr char kMagic[8] = "fastdt\n";
inline constexpr int kFormatVersion = 1;

// Values of the format's basic types, in the order in which they lie.
class Stream {
 public:
  template <typename T>
  struct Array {
    std::vector<int> shape;
    std::span<const T> values;
  };

  explicit Stream(Bytes bytes) : rest_(bytes) {
    require_valid(reinterpret_cast<std::uintptr_t>(bytes.data()) % 4 == 0, "alignment");
    require_valid(std::memcmp(take(sizeof kMagic), kMagic, sizeof kMagic) == 0, "start");
    require_valid(integer() == kFormatVersion, "format version");
  }

  int integer() { return scalar<std::int32_t>(); }
  double number() { return scalar<double>(); }
  bool flag() { return choice<bool>(true); }
  std::vector<int> integers() {
    return list([&] { return integer(); });
  }

  template <typename Enum>
  Enum choice(Enum last) {
    const int index = integer();
    require_valid(index >= 0 && index <= static_cast<int>(last), "choice");
    return static_cast<Enum>(index);
  }

  template <typename Read>
  auto list(const Read& read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items;
    for (int n = count(); n > 0; --n) items.push_back(read());
    return items;
  }

  Bytes bytes() {
    const std::size_t n = count();
    return {take((n + 3) / 4 * 4), n};
  }
  std::string text() {
    const Bytes letters = bytes();
    return {reinterpret_cast<const char*>(letters.data()), letters.size()};
  }

  std::vector<double> numbers() {
    return list([&] { return number(); });
  }

  // A view of the bytes, which must have this many axes.
  template <typename T = float>
  Array<T> array(std::size_t n_axes) {
    std::vector<int> shape = integers();
    require_valid(shape.size() == n_axes, "array");
    std::size_t size = 1;
    for (const int side : shape) {
      require_valid(side >= 1 && size <= rest_.size() / side, "array");
      size *= side;
    }
    return {std::move(shape), {reinterpret_cast<const T*>(take(size * sizeof(T))), size}};
  }
  Array<float> optional_array(std::size_t n_axes) {
    return flag() ? array(n_axes) : Array<float>{};
  }
  std::vector<int> indices() {
    const std::span<const int> values = array<int>(1).values;
    return {values.begin(), values.end()};
  }

  void expect_end() const { require_valid(rest_.empty(), "length"); }

 private:
  const std::byte* take(std::size_t size) {
    require_valid(size <= rest_.size(), "length");
    return std::exchange(rest_, rest_.subspan(size)).data();
  }
  template <typename T>
  T scalar() {
    T value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }
  int count() {
    const int n = integer();
    require_valid(n >= 0, "count");
    return n;
  }

  Bytes rest_;
};

}  // namespace fastdt
