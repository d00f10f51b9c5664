#include "program/space.h"

#include <cmath>
#include <cstdint>

namespace fastdt {

int size_of(const std::vector<int>& shape) {
  std::int64_t size = 1;
  for (const int side : shape) require_valid(side >= 0 && (size *= side) <= kMaxValues, "shape");
  return size;
}

void Space::check() const {
  constexpr int kExact = 1 << 24;  // float32 holds whole numbers up to here
  const std::size_t n_values = size();
  const bool counted = kind == Kind::kDiscrete || kind == Kind::kBinary;
  require_valid(choices.size() == counted * n_values && start.size() == choices.size(), "choices");
  for (std::size_t i = 0; i < choices.size(); ++i) {
    require_valid(choices[i] >= 1 && start[i] >= -kExact && start[i] <= kExact - choices[i],
                  "choices");
  }
}

bool Space::has_values_of(const Space& other) const {
  return name == other.name && shape == other.shape && choices == other.choices &&
         start == other.start;
}

bool Space::allows(int index, double value) const {
  return value >= start[index] && value < start[index] + choices[index] &&
         value == std::trunc(value);
}

std::string Space::describe_choices(int index) const {
  return "whole numbers from " + std::to_string(start[index]) + " to " +
         std::to_string(start[index] + choices[index] - 1);
}

std::string Space::expression(const std::string& variable, int index) const {
  std::string indices;
  for (auto side = shape.rbegin(); side != shape.rend(); index /= *side++) {
    indices = std::to_string(index % *side) + (indices.empty() ? "" : ", ") + indices;
  }
  return variable + (name.empty() ? "" : "['" + name + "']") +
         (shape.empty() ? "" : "[" + indices + "]");
}

Space read_space(Stream& in) {
  Space space{in.text(), in.integers(), in.choice(Space::Kind::kBinary),
              in.flag(), in.integers(), in.integers()};
  if (space.kind == Space::Kind::kBinary) {
    require_valid(space.size() <= 1 << 16, "choices");
    space.choices.assign(space.size(), 2);
    space.start.assign(space.size(), 0);
  }
  return space;
}

}  // namespace fastdt
