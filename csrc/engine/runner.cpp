#include "engine/runner.h"

#include <algorithm>
#include <limits>

namespace fastdt {
namespace {

using simd::Rows;

// Handing a task to another core costs about as much as this many multiply-adds.
constexpr double kMinTaskCost = 120e3;
// Loading a weight from outside the core's own caches takes as long as multiplying it by this many
// rows.
constexpr int kRowsPerRead = 8;

// A very wide integer product takes a few rows at a time, to keep its source within this size.
constexpr int kMostQuantisedBlocks = 4096;

// The largest of size(op) over the program's ops of one type.
template <typename Kind, typename Size>
int largest(const Program& program, const Size& size) {
  int found = 0;
  for (const Stage* stage : {&program.encode, &program.token, &program.window, &program.final}) {
    for (const Op& any : stage->ops) {
      if (const auto* op = std::get_if<Kind>(&any)) found = std::max<int>(found, size(*op));
    }
  }
  return found;
}

// The number of blocks in a quantised row, which is 0 for a product of floats.
int row_blocks(const simd::PackedWeights& weights) {
  return simd::is_integer(weights.packing) ? weights.n_blocks() : 0;
}

int row_blocks(const Linear& op) { return op.groups.size() * row_blocks(op.groups[0]); }

struct OpRunner : Runner {
  Rows rows;
  std::span<const Segment> segments;
  int n_rows;
  const simd::Kernels& kernels;

  Rows at(Columns columns, int row = 0) const { return rows.from(row, columns.offset); }

  // Calls visit(segment, position, row) for each token, in order.
  template <typename Visit>
  void for_each_token(const Visit& visit) const {
    for (const Segment& segment : segments) {
      for (int i = 0; i < segment.n_rows; ++i)
        visit(segment, segment.position + i, segment.row + i);
    }
  }

  // Runs work(first, end, thread) over items [0, n_items), which cost `cost` multiply-adds in all.
  template <typename Work>
  void split(std::int64_t n_items, double cost, const Work& work, int uses_per_row = 1) const {
    // An op that uses each weight only a few times is bound by memory, which is fastest if each
    // thread reads one long range. Otherwise small tasks even out the threads' speeds.
    const int tasks_each = n_rows * uses_per_row <= kRowsPerRead ? 1 : 4;
    const int most = std::min<std::int64_t>(n_items, tasks_each * scratch.size());
    const int n_tasks = pool ? std::min<double>(most, cost / kMinTaskCost) : 1;
    if (n_tasks <= 1) return work(0, n_items, thread);
    pool->parallel_for(n_tasks, thread, [&](int task, int task_thread) {
      work(n_items * task / n_tasks, n_items * (task + 1) / n_tasks, task_thread);
    });
  }

  void multiply(const simd::PackedWeights& weights, simd::QuantisedRows quantised,
                const simd::Product& product, int first_panel, int end_panel) const {
    if (simd::is_integer(weights.packing)) {
      kernels.integer->linear(weights, quantised, product, first_panel, end_panel);
    } else {
      kernels.linear(weights, product, first_panel, end_panel);
    }
  }

  // Multiplies `height` rows from `top` on.
  void multiply_rows(const Linear& op, int top, int height) const {
    const int n_groups = op.groups.size(), n_panels = op.groups[0].n_panels();
    const int n_blocks = row_blocks(op.groups[0]);
    // The threads all read the rows that this one quantises.
    const simd::QuantisedRows quantised{scratch[thread]->quantised.data(), row_blocks(op)};
    for (int group = 0; n_blocks > 0 && group < n_groups; ++group) {
      const simd::PackedWeights& weights = op.groups[group];
      kernels.integer->quantise(weights, at(op.source).from(top, group * weights.inputs), height,
                                quantised.from(0, group * n_blocks));
    }
    const double cost =
        double(op.source.width) * op.groups[0].outputs * std::max(height, kRowsPerRead);
    const auto part = [&](int first_row, int end_row, int first, int end) {
      for (int group = first / n_panels; group * n_panels < end; ++group) {
        const simd::PackedWeights& weights = op.groups[group];
        const simd::Product product{at(op.source).from(top + first_row, group * weights.inputs),
                                    at(op.target).from(top + first_row, group * weights.outputs),
                                    end_row - first_row, op.activation, op.accumulate};
        multiply(weights, quantised.from(first_row, group * n_blocks), product,
                 std::max(0, first - group * n_panels), std::min(n_panels, end - group * n_panels));
      }
    };
    const int n_all = n_groups * n_panels;
    const int n_bands = std::min<int>(scratch.size(), height / kRowsPerRead);
    if (n_all >= n_bands) {
      split(n_all, cost, [&](int first, int end, int) { part(0, height, first, end); });
    } else {  // there are too few panels for the threads, so they split the rows
      split(n_bands, cost, [&](int first, int end, int) {
        part(height * first / n_bands, height * end / n_bands, 0, n_all);
      });
    }
  }

  void operator()(const Linear& op) const {
    const int n_blocks = row_blocks(op);
    const int most = n_blocks ? scratch[thread]->quantised.size() / n_blocks : n_rows;
    for (int top = 0; top < n_rows; top += most)
      multiply_rows(op, top, std::min(most, n_rows - top));
  }

  void operator()(const Conv& op) const {
    const int n_pixels = op.origins.size(), channels = op.weights.outputs;
    const double cost = double(n_rows) * op.target.width * op.weights.inputs;
    const auto convolve = [&](int first, int end, int task_thread) {
      const Rows patches = scratch[task_thread]->patches;
      const simd::QuantisedRows quantised{scratch[task_thread]->quantised.data(),
                                          row_blocks(op.weights)};
      for (int n_patches; first < end; first += n_patches) {
        const int image = first / n_pixels, pixel = first % n_pixels;
        n_patches = std::min({OpScratch::kPatchRows, n_pixels - pixel, end - first});
        for (int p = 0; p < n_patches; ++p) {
          kernels.gather_patch(patches[p], at(op.source)[image] + op.origins[pixel + p],
                               op.runs.data(), op.runs.size(), op.run_length);
        }
        const Rows pixels{at(op.target)[image], channels};
        if (quantised.stride) kernels.integer->quantise(op.weights, patches, n_patches, quantised);
        multiply(op.weights, quantised,
                 {patches, pixels.from(pixel), n_patches, op.activation, false}, 0,
                 op.weights.n_panels());
      }
    };
    split(n_rows * n_pixels, cost, convolve, n_pixels);
  }

  void operator()(const Norm& op) const {
    kernels.norm(at(op.source), at(op.target), n_rows, op.source.width, op.eps, op.gain.data(),
                 op.bias.data());
  }

  void operator()(const Activate& op) const {
    kernels.activate(at(op.target), n_rows, op.target.width, op.activation);
  }

  void operator()(const Copy& op) const {
    for (int row = 0; row < n_rows; ++row) {
      if (op.accumulate) {
        kernels.add(at(op.target)[row], at(op.source)[row], op.source.width);
      } else {
        std::copy_n(at(op.source)[row], op.source.width, at(op.target)[row]);
      }
    }
  }

  std::int64_t table_index(PositionIndex kind, const Segment& segment,
                           std::int64_t position) const {
    const Timeline& timeline = kv_cache.timeline;
    const std::int64_t timestep = segment.timestep;
    const auto given = [&](std::int64_t step) {
      return timesteps ? timesteps[segment.env * timeline.context + step] : step;
    };
    switch (kind) {
      case PositionIndex::kTimestep:
        return given(timeline.timestep(position));
      case PositionIndex::kNewestTimestep:
        return given(timestep);
      case PositionIndex::kSlotFromStart:
        return position - timeline.first(timestep);
      case PositionIndex::kSlotFromEnd:
        break;
    }
    return position - timeline.start(timestep - timeline.window_steps + 1);
  }

  void operator()(const AddPosition& op) const {
    const int width = op.target.width;
    const std::int64_t last = op.table.size() / width - 1;
    for_each_token([&](const Segment& segment, std::int64_t position, int row) {
      const std::int64_t index = table_index(op.index, segment, position);
      kernels.add(at(op.target)[row], &op.table[std::clamp<std::int64_t>(index, 0, last) * width],
                  width);
    });
  }

  void operator()(const Append& op) const {
    const auto& [n_heads, size, reaches] = program.caches[op.cache];
    for (const Segment& segment : segments) {
      for (int head = 0; head < n_heads; ++head) {
        kernels.append(
            kv_cache.head(segment.env, op.cache, head), at(op.keys).from(segment.row, head * size),
            at(op.values).from(segment.row, head * size), segment.n_rows, segment.position);
      }
    }
  }

  void attend(const Attend& op, const Segment& segment, int head, float* scores) const {
    const Timeline& timeline = kv_cache.timeline;
    const simd::HeadCache cache = kv_cache.head(segment.env, op.cache, head);
    const bool heads_share_cache = program.caches[op.cache].n_heads < op.n_heads;
    const std::int64_t first = timeline.first(segment.timestep), n_slots = program.n_slots();
    const int tile_rows = heads_share_cache ? 1 : simd::kTileRows;
    const int most = program.reach(op.cache, head);
    for (int i = 0; i < segment.n_rows; i += tile_rows) {
      const int height = std::min(tile_rows, segment.n_rows - i);
      simd::KeyRange reach[simd::kTileRows];
      for (int r = 0; r < height; ++r) {
        const std::int64_t position = segment.position + i + r;
        const auto newest = program.sliding ? timeline.timestep(position) : segment.timestep;
        reach[r] = {std::max(timeline.first(newest), position + 1 - most), position};
        if (!op.slot_bias.empty()) reach[r].last = first + program.group_end(position - first) - 1;
      }
      const Rows source = at(op.queries).from(segment.row + i, head * cache.size);
      const Rows target = at(op.target).from(segment.row + i, head * cache.size);
      simd::Queries queries{source, target, height, reach, 1, op.accumulate};
      if (heads_share_cache) {  // the kernel then takes one token's heads as its rows
        queries = {{source.data, cache.size},
                   {target.data, cache.size},
                   op.n_heads,
                   reach,
                   0,
                   op.accumulate};
      }
      if (!op.distances.empty()) queries.distances = op.distances[head];
      if (!op.slot_bias.empty()) {
        const std::int64_t head_stride =
            std::ssize(op.slot_bias) > n_slots * n_slots ? n_slots * n_slots : 0;
        const std::int64_t start = head * head_stride + (segment.position + i - first) * n_slots;
        queries.bias = &op.slot_bias[start];
        queries.scale = op.slot_scale.empty() ? nullptr : &op.slot_scale[start];
        queries.table_stride = heads_share_cache ? head_stride : n_slots;
      }
      kernels.attend(cache, queries, scores);
    }
  }

  void operator()(const Attend& op) const {
    const int n_heads = program.caches[op.cache].n_heads;
    const double cost = 2. * kv_cache.capacity * op.queries.width *
                        std::max<double>(n_rows, kRowsPerRead * segments.size());
    // There may be too few heads to share evenly, so a single segment is also split by rows.
    constexpr int kBand = 4 * simd::kTileRows;
    const int n_bands = pool && segments.size() == 1 ? (n_rows + kBand - 1) / kBand : 1;
    split(segments.size() * n_heads * n_bands, cost, [&](int first, int end, int task_thread) {
      for (int item = first; item < end; ++item) {
        Segment band = segments[item / n_bands / n_heads];
        if (n_bands > 1) {
          const int skipped = item % n_bands * kBand;
          band.position += skipped;
          band.row += skipped;
          band.n_rows = std::min(kBand, band.n_rows - skipped);
        }
        attend(op, band, item / n_bands % n_heads, scratch[task_thread]->scores);
      }
    });
  }

  void operator()(const Gate& op) const {
    kernels.gate({at(op.gate), at(op.source), at(op.target), op.tanh, op.keep}, n_rows,
                 op.target.width);
  }

  void operator()(const Carry& op) const {
    for (const Segment& step : segments) {
      float* state = at(op.state)[step.row];
      if (op.store) {
        std::copy_n(state, op.state.width, kv_cache.state(step.env, step.timestep));
      } else if (step.timestep > 0) {
        std::copy_n(kv_cache.state(step.env, step.timestep - 1), op.state.width, state);
      } else {
        std::fill_n(state, op.state.width, 0.f);
      }
    }
  }

  void operator()(const Elementwise& op) const {
    // A band of rows takes all the steps while it is in the first-level cache.
    constexpr int kBandFloats = 2048;
    const int width = op.target.width, height = std::max(1, kBandFloats / width);
    const int n_bands = (n_rows + height - 1) / height;
    split(n_bands, 4. * n_rows * width * op.steps.size(), [&](int first, int end, int) {
      for (int row = first * height; row < std::min(n_rows, end * height); row += height) {
        Rows source = at(op.source, row);
        for (const auto& [function, operand, constant] : op.steps) {
          const bool broadcast = (operand ? operand->width : constant.size()) == 1;
          kernels.apply({function, source, at(op.target, row),
                         operand ? at(*operand, row).data : constant.data(),
                         operand ? rows.stride : 0, broadcast},
                        std::min(height, n_rows - row), width);
          source = at(op.target, row);
        }
      }
    });
  }

  void operator()(const Reduce& op) const {
    for (int row = 0; row < n_rows; ++row) {
      kernels.reduce(at(op.source)[row], at(op.target)[row], op.target.width,
                     op.source.width / op.target.width, op.max);
    }
  }

  void operator()(const Gather& op) const {
    split(n_rows, 4. * n_rows * op.target.width, [&](int first, int end, int) {
      for (int row = first; row < end; ++row) {
        kernels.gather(at(op.source)[row], at(op.target)[row], op.indices.data(), op.fill.data(),
                       op.target.width);
      }
    });
  }

  void operator()(const Lookup& op) const {
    const std::size_t width = op.target.width;
    for (int row = 0; row < n_rows; ++row) {
      const double index = *at(op.source)[row];
      if (index >= 0 && index < op.table.size() / width) {
        std::copy_n(&op.table[std::size_t(index) * width], width, at(op.target)[row]);
      } else {
        std::fill_n(at(op.target)[row], width, std::numeric_limits<float>::quiet_NaN());
      }
    }
  }

  void operator()(const Position& op) const {
    for_each_token([&](const Segment& segment, std::int64_t position, int row) {
      *at(op.target)[row] = table_index(op.index, segment, position);
    });
  }

  void operator()(const Delay& op) const {
    const int width = op.target.width;
    for_each_token([&](const Segment& segment, std::int64_t position, int row) {
      std::copy_n(at(op.source)[row], width, kv_cache.history(segment.env, position) + op.history);
      if (position - op.distance < kv_cache.timeline.first(segment.timestep)) {
        std::fill_n(at(op.target)[row], width, 0.f);
      } else {
        std::copy_n(kv_cache.history(segment.env, position - op.distance) + op.history, width,
                    at(op.target)[row]);
      }
    });
  }

  void operator()(const Scan& op) const {
    const int width = op.target.width;
    for_each_token([&](const Segment& segment, std::int64_t position, int row) {
      float *state = kv_cache.history(segment.env, position) + op.history,
            *source = at(op.source)[row];
      if (position == kv_cache.timeline.first(segment.timestep)) {
        for (float* target : {state, at(op.target)[row]}) std::copy_n(source, width, target);
      } else {
        kernels.scan(kv_cache.history(segment.env, position - 1) + op.history, at(op.decay)[row],
                     source, state, at(op.target)[row], width);
      }
    });
  }
};

}  // namespace

OpScratch::OpScratch(const Program& program, const KvCache& kv_cache)
    : arena(0), scores(arena.take(simd::score_scratch_size(kv_cache.capacity))) {
  patches.stride =
      staggered_stride(largest<Conv>(program, [](const Conv& op) { return op.weights.inputs; }));
  patches.data = arena.take(kPatchRows * patches.stride);
  const std::size_t by_row =
      largest<Linear>(program, [](const Linear& op) { return row_blocks(op); });
  const std::size_t by_patch =
      largest<Conv>(program, [](const Conv& op) { return row_blocks(op.weights); });
  const std::size_t n_blocks =
      std::max({by_row, std::min<std::size_t>(kPassRows * by_row, kMostQuantisedBlocks),
                kPatchRows * by_patch});
  float* blocks = arena.take(n_blocks * sizeof(simd::QuantisedBlock) / sizeof(float));
  quantised = {reinterpret_cast<simd::QuantisedBlock*>(blocks), n_blocks};
}

void Runner::run(const Stage& stage, Rows rows, std::span<const Segment> segments) const {
  if (segments.empty()) return;
  const int n_rows = segments.back().row + segments.back().n_rows;
  const OpRunner run_op{*this, rows, segments, n_rows, program.kernels};
  for (const Op& op : stage.ops) std::visit(run_op, op);
}

}  // namespace fastdt
