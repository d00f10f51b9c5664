// StepWindows behind NumPy arrays. Cropping, converting and scaling happen here because after a
// pause each different NumPy operation costs a fifth of a step.
#pragma once

#include <climits>
#include <cmath>
#include <limits>

#include "bindings/arguments.h"
#include "bindings/exclusive.h"
#include "engine/step_windows.h"
#include "program/reader.h"
#include "program/rules.h"

namespace fastdt {

// Which steps of an argument that is laid out as [n_rows][n_given][item] make the windows.
struct Crop {
  py::ssize_t n_rows, n_given, n_steps;
};

// Turns an argument into [n_rows][n_steps][item] values: (clip(x, low, high) - centre) / spread.
template <typename T>
class Operand {
 public:
  explicit Operand(py::ssize_t item, const std::vector<double>& centre = {0},
                   const std::vector<double>& spread = {1}, double low = -INFINITY,
                   double high = INFINITY)
      : item(item),
        as_given_(centre == std::vector{0.} && spread == std::vector{1.} && std::isinf(low) &&
                  std::isinf(high)),
        centre_(centre.begin(), centre.end()),
        spread_(spread.begin(), spread.end()),
        low_(std::isinf(low) ? std::numeric_limits<T>::lowest() : T(low)),
        high_(std::isinf(high) ? std::numeric_limits<T>::max() : T(high)) {
    for (std::vector<T>* values : {&centre_, &spread_}) {
      if (values->size() == 1) values->resize(item, values->front());
      if (std::ssize(*values) != item) throw py::value_error("the units do not fit the model");
    }
  }

  // Returns null if the array has the wrong size or an unusual type. The array must outlive the
  // result.
  const T* read(py::array& array, Crop crop) {
    if (array.size() != crop.n_rows * crop.n_given * item) return nullptr;
    if ((array.flags() & kPlain) != kPlain) array = py::array::ensure(array, kPlain);
    if (!array) throw std::bad_alloc();
    const T* result = nullptr;
    with_values(array, [&](const auto* given) { result = convert(given, crop); });
    return result;
  }

  const py::ssize_t item;

 private:
  template <typename Given>
  const T* convert(const Given* given, Crop crop) {
    if constexpr (std::is_integral_v<T> && !std::is_integral_v<Given>) return nullptr;
    given += (crop.n_given - crop.n_steps) * item;
    if constexpr (std::is_same_v<Given, T>) {
      if (as_given_ && (crop.n_rows == 1 || crop.n_steps == crop.n_given)) return given;
    }
    staged_.resize(crop.n_rows * crop.n_steps * item);
    T* target = staged_.data();
    for (py::ssize_t row = 0; row < crop.n_rows; ++row) {
      for (py::ssize_t step = 0; step < crop.n_steps; ++step, target += item) {
        const Given* source = given + (row * crop.n_given + step) * item;
        for (py::ssize_t i = 0; i < item; ++i) {
          target[i] = (std::clamp<T>(source[i], low_, high_) - centre_[i]) / spread_[i];
        }
      }
    }
    return staged_.data();
  }

  const bool as_given_;
  std::vector<T> centre_, spread_, staged_;
  const T low_, high_;
};

class BoundWindowEngine {
 public:
  BoundWindowEngine(std::unique_ptr<const Program> program, const EpisodeRules& units,
                    int n_threads)
      : windows_(std::move(program), units.n_actions, n_threads),
        returns_(1, {0}, {units.return_scale}, units.return_low, units.return_high),
        states_(windows_.state_size, units.state_mean, units.state_std),
        actions_(windows_.n_actions, units.action_offset, units.action_scale) {}

  py::object run(py::array returns, py::array states, py::array actions,
                 std::optional<py::array> timesteps, std::optional<py::array> mask,
                 py::ssize_t n_rows, py::ssize_t n_steps, bool at_returns, bool at_actions,
                 bool newest_only) {
    if (std::min(n_rows, n_steps) < 1 || std::max(n_rows, n_steps) > INT_MAX) return py::none();
    const Crop crop{n_rows, returns.size() / n_rows, n_steps};
    if (crop.n_given < n_steps) return py::none();

    const OutputSelection selection{at_returns, at_actions, newest_only};
    py::array_t<float> outputs(std::array<py::ssize_t, 4>{n_rows, newest_only ? 1 : n_steps,
                                                          selection.per_step(),
                                                          windows_.engine.program().outputs.width});
    bool usable = false;
    exclusively_(false, [&] {
      const WindowBatch call{.n_rows = static_cast<int>(n_rows),
                             .n_steps = static_cast<int>(n_steps),
                             .returns = returns_.read(returns, crop),
                             .states = states_.read(states, crop),
                             .actions = actions_.read(actions, crop),
                             .timesteps = timesteps ? timesteps_.read(*timesteps, crop) : nullptr,
                             .mask = mask ? mask_.read(*mask, crop) : nullptr,
                             .selection = selection,
                             .outputs = outputs.mutable_data()};
      if (call.returns && call.states && call.actions && (call.mask || !mask)) {
        without_gil([&] { usable = windows_.run(call); });
      }
    });
    if (!usable) return py::none();
    return py::make_tuple(outputs, windows_.timesteps_read());
  }

  void prepare() {
    exclusively_(true, [&] { windows_.engine.prepare(); });
  }

  std::int64_t n_computed() const { return windows_.engine.n_computed(); }

 private:
  StepWindows windows_;
  Operand<float> returns_, states_, actions_, mask_{1};
  Operand<std::int64_t> timesteps_{1};
  Exclusive exclusively_;
};

}  // namespace fastdt
