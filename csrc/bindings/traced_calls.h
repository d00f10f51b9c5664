// Calls a WindowEngine with the arguments of a traced function, and arranges its results.
#pragma once

#include <memory>

#include "bindings/arguments.h"
#include "bindings/exclusive.h"
#include "engine/engine.h"
#include "engine/window_engine.h"

namespace fastdt {

// One engine serves all the layouts whose programs agree.
struct SharedWindowEngine {
  SharedWindowEngine(std::unique_ptr<const Program> program, std::vector<Columns> inputs,
                     int n_threads)
      : engine(std::move(program), std::move(inputs), n_threads) {}

  WindowEngine engine;
  Exclusive exclusively;
};

// fastdt.compiler.tracing.windows.CallLayout, which documents the fields.
class TracedCall {
 public:
  TracedCall(std::shared_ptr<SharedWindowEngine> shared, py::handle layout)
      : shared_(std::move(shared)),
        argument_sizes_(field<std::vector<std::int64_t>>(layout, "argument_sizes")),
        reads_(runs(layout, "reads")),
        writes_(runs(layout, "writes")) {
    const WindowEngine& engine = shared_->engine;
    const auto wanted = field<std::vector<bool>>(layout, "wanted");
    for (const int kind : field<std::vector<int>>(layout, "kinds")) {
      const std::size_t size = engine.inputs().at(kind).width;
      tokens_.push_back({kind, {}, 0, wanted.at(tokens_.size())});
      starts_.push_back(starts_.back() + size);
    }
    for (const auto& result : field<std::vector<Plain<float>>>(layout, "results")) {
      results_.emplace_back(result.data(), result.data() + result.size());
    }
    const std::int64_t n_outputs = std::ssize(tokens_) * engine.program().outputs.width;
    bool fits = std::ssize(tokens_) <= engine.program().n_slots();
    for (const Run& run : reads_) fits &= run.fits(argument_sizes_.at(run.array), n_staged());
    for (const Run& run : writes_) fits &= run.fits(results_.at(run.array).size(), n_outputs);
    if (!fits) throw py::value_error("the layout does not fit the program");
  }

  // Each argument holds `n_rows` rows, or one that all share. Returns a list of [n_rows][size]
  // arrays, or None if the engine cannot take these values.
  py::object run(const std::vector<py::array>& arguments, int n_rows) {
    if (n_rows < 1 || arguments.size() != argument_sizes_.size()) return py::none();
    py::list arrays;
    std::vector<float*> targets;
    for (const std::vector<float>& result : results_) {
      py::array_t<float> array({py::ssize_t{n_rows}, std::ssize(result)});
      targets.push_back(array.mutable_data());
      arrays.append(std::move(array));
    }
    bool taken = true;
    shared_->exclusively(false, [&] {
      staged_.resize(n_rows * n_staged());
      for (int index = 0; const py::array& array : arguments)
        taken &= stage(array, index++, n_rows);
      if (taken) without_gil([&] { taken = compute(n_rows, targets); });
    });
    return taken ? py::object(arrays) : py::none();
  }

 private:
  // Consecutive values that move between one of the call's arrays and the engine's.
  struct Run {
    std::int64_t array, in_array, in_engine, length;

    bool fits(std::int64_t array_size, std::int64_t engine_size) const {
      return std::min({in_array, in_engine, length}) >= 0 && length <= array_size - in_array &&
             length <= engine_size - in_engine;
    }
  };

  static std::vector<Run> runs(py::handle layout, const char* name) {
    const auto table = field<Plain<std::int64_t>>(layout, name);
    const Run* first = reinterpret_cast<const Run*>(table.data());
    return {first, first + table.size() / 4};
  }

  // All tokens' inputs, and then the newest timestep.
  std::int64_t n_staged() const { return starts_.back() + 1; }

  bool stage(const py::array& given, int index, int n_rows) {
    const py::array array = py::array::ensure(given, kPlain);
    const std::int64_t size = argument_sizes_[index], stride = array.size() == size ? 0 : size;
    bool exact = false;
    if (stride && array.size() != n_rows * size) return false;
    with_values(array, [&]<typename Given>(const Given* values) {
      exact = true;
      for (int row = 0; row < n_rows; ++row, values += stride) {
        for (const Run& run : reads_) {
          if (run.array != index) continue;
          const std::span part(values + run.in_array, run.length);
          std::ranges::copy(part, &staged_[row * n_staged() + run.in_engine]);
          if constexpr (std::is_integral_v<Given> && sizeof(Given) > 1) {
            constexpr int kLargest = 1 << 24;  // beyond this, float32 skips integers
            for (const Given value : part) exact &= value >= -kLargest && value <= kLargest;
          }
        }
      }
    });
    return exact;
  }

  bool compute(int n_rows, std::span<float* const> targets) {
    windows_.resize(n_rows, tokens_);
    for (int row = 0; row < n_rows; ++row) {
      const float* staged = &staged_[row * n_staged()];
      const float newest = staged[starts_.back()];
      if (!usable(newest)) return false;
      for (int i = 0; GivenToken& token : windows_[row]) {
        token.input = {staged + starts_[i], staged + starts_[i + 1]};
        token.timestep = newest;
        ++i;
      }
    }
    return shared_->engine.run(windows_, [&](int row) {
      const float* outputs = shared_->engine.output(row, 0);
      const auto target = [&](std::size_t index) {
        return targets[index] + row * results_[index].size();
      };
      for (std::size_t i = 0; i < results_.size(); ++i) std::ranges::copy(results_[i], target(i));
      for (const Run& run : writes_) {
        std::copy_n(outputs + run.in_engine, run.length, target(run.array) + run.in_array);
      }
    });
  }

  const std::shared_ptr<SharedWindowEngine> shared_;
  const std::vector<std::int64_t> argument_sizes_;
  const std::vector<Run> reads_, writes_;
  std::vector<GivenToken> tokens_;
  std::vector<std::int64_t> starts_{0};  // of each token's input among the staged values
  std::vector<std::vector<float>> results_;
  std::vector<float> staged_;
  std::vector<std::vector<GivenToken>> windows_;
};

}  // namespace fastdt
