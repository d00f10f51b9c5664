// Reads an observation as the environment gives it: one array, or a dict or tuple of them.
#pragma once

#include "bindings/arguments.h"
#include "engine/units.h"

namespace fastdt {

class ObservationReader {
 public:
  // The values of all rows, flattened, and the array that holds them.
  struct Result {
    Observation values;
    py::array owner;
  };

  // `rules` must outlive it.
  explicit ObservationReader(const EpisodeRules& rules)
      : spaces_(rules.observation_spaces), width_(rules.observation_size()) {
    for (const Space& space : spaces_) {
      shapes_.emplace_back(space.shape.begin(), space.shape.end());
      has_images_ |= space.kind == Space::Kind::kImage;
    }
  }

  Result read(py::handle obs, std::optional<py::ssize_t> n_rows) const {
    // Images are large, and their pixels are exact in float32.
    if (!spaces_[0].name.empty())
      return has_images_ ? flatten<float>(obs, n_rows) : flatten<double>(obs, n_rows);
    const py::array given = numbers(obs, "obs");
    PerRow::require_shape(given, "obs", n_rows, shapes_[0]);
    return in_place(given);
  }

 private:
  // The usual dtypes are read where they lie; the others are converted.
  static Result in_place(const py::array& given) {
    const auto read_as = [&]<typename T>(T) -> Result {
      const bool plain =
          (given.flags() & kPlain) == kPlain && py::isinstance<py::array_t<T>>(given);
      py::array array = plain ? given : Plain<T>(given);
      return {static_cast<const T*>(array.data()), std::move(array)};
    };
    const char type = given.dtype().char_();
    return type == 'f' ? read_as(0.f) : type == 'B' ? read_as(std::uint8_t{}) : read_as(0.);
  }

  py::object entry(py::handle obs, const std::string& name) const {
    const py::str key(name);
    if (PyDict_CheckExact(obs.ptr()) && obs.contains(key)) return obs[key];
    py::list names;
    for (const Space& space : spaces_) names.append(space.name);
    return py::module_::import("fastdt.spec.spaces").attr("entry_of")(obs, key, names);
  }

  template <typename T>
  Result flatten(py::handle obs, std::optional<py::ssize_t> n_rows) const {
    py::array_t<T> flat({n_rows.value_or(1), width_});
    T* column = flat.mutable_data();
    for (std::size_t i = 0; i < spaces_.size(); ++i) {
      const std::string name = "obs['" + spaces_[i].name + "']";
      const py::array given = numbers(entry(obs, spaces_[i].name), name.c_str());
      PerRow::require_shape(given, name.c_str(), n_rows, shapes_[i]);
      const py::ssize_t size = spaces_[i].size();
      const auto copy_rows = [&](const auto* values) {
        for (py::ssize_t row = 0; row < n_rows.value_or(1); ++row) {
          std::copy_n(values + row * size, size, column + row * width_);
        }
      };
      const Result part = in_place(given);
      std::visit(copy_rows, part.values);
      column += size;
    }
    return {flat.data(), std::move(flat)};
  }

  const std::vector<Space>& spaces_;
  const py::ssize_t width_;
  std::vector<std::vector<py::ssize_t>> shapes_;
  bool has_images_ = false;
};

}  // namespace fastdt
