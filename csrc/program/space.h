// One array of an observation, or an action. fastdt.spec.Space documents the fields.
#pragma once

#include <string>
#include <vector>

#include "program/stream.h"

namespace fastdt {

inline constexpr int kMaxValues = 1 << 28;

// Throws std::invalid_argument if it is negative or over kMaxValues.
int size_of(const std::vector<int>& shape);

struct Space {
  enum class Kind { kBox, kImage, kDiscrete, kBinary };

  std::string name;
  std::vector<int> shape;
  Kind kind = Kind::kBox;
  bool channels_last = false;
  std::vector<int> choices, start;  // for each value, also if it is binary

  void check() const;

  int size() const { return size_of(shape); }
  // Whether an environment that suits one also suits the other.
  bool has_values_of(const Space& other) const;
  // Whether `value` is one of the choices of value `index`.
  bool allows(int index, double value) const;
  // Such as "whole numbers from 0 to 3".
  std::string describe_choices(int index) const;
  // The expression that picks value `index` of `variable`, such as obs['arm'][2].
  std::string expression(const std::string& variable, int index) const;
};

Space read_space(Stream& in);

}  // namespace fastdt
