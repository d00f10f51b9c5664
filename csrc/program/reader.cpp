#include "program/reader.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "program/require.h"

namespace fastdt {
namespace {

std::vector<CacheShape> caches_from(Stream& in) {
  return in.list([&] {
    return CacheShape{in.integer(), in.integer(), in.flag() ? in.integers() : std::vector<int>()};
  });
}

// Reads what follows a program's caches, and packs the weights into the program's memory.
struct ProgramReader {
  Stream& in;
  Program& program;

  Columns columns() { return {in.integer(), in.integer()}; }
  simd::Activation activation() { return in.choice(simd::Activation::kSilu); }
  PositionIndex position_index() { return in.choice(PositionIndex::kSlotFromEnd); }
  std::span<const float> kept(std::size_t n_axes) { return program.keep(in.array(n_axes).values); }
  std::span<const float> optional_kept(std::size_t n_axes) {
    return program.keep(in.optional_array(n_axes).values);
  }

  Linear linear() {
    const Columns source = columns(), target = columns();
    const auto weight = in.array(3), bias = in.array(2);
    Linear op{source, target, {}, activation(), in.flag()};
    const ProductHints hints{.sparse_input = in.flag(), .full_precision = in.flag()};
    require_valid(std::ranges::equal(bias.shape, std::span(weight.shape).first(2)), "bias");
    const std::size_t n_outputs = weight.shape[1], size = n_outputs * weight.shape[2];
    for (int group = 0; group < weight.shape[0]; ++group) {
      op.groups.push_back(program.pack(weight.values.subspan(group * size, size),
                                       bias.values.subspan(group * n_outputs, n_outputs), hints));
    }
    return op;
  }

  Conv conv() {
    const Columns source = columns(), target = columns();
    const auto weight = in.array(2), bias = in.array(1);
    return {source,       target,       program.pack(weight.values, bias.values, {}),
            activation(), in.indices(), in.indices(),
            in.integer()};
  }

  Attend attend() {
    Attend op{columns(), columns(), in.integer(), in.integer(), in.flag()};
    require_valid(op.cache >= 0 && op.cache < std::ssize(program.caches), "cache");
    const CacheShape& cache = program.caches[op.cache];
    const auto keys = in.optional_array(3), bias = in.optional_array(2);
    if (!bias.values.empty()) {
      const std::size_t n_heads = bias.shape[0], n = bias.shape[1];
      const std::size_t size = keys.values.size() / bias.values.size();
      require_valid(keys.values.empty() ||
                        keys.shape == std::vector{bias.shape[0], bias.shape[1], cache.head_size},
                    "distance keys");
      require_valid(cache.reaches.empty() || cache.reaches.size() == n_heads, "reaches");
      for (std::size_t head = 0; head < n_heads; ++head) {
        const std::size_t count =
            cache.reaches.empty() ? n : std::min<std::size_t>(n, cache.reaches[head]);
        op.distances.push_back(
            program.pack_distances(keys.values.subspan(head * n * size, count * size),
                                   bias.values.subspan(head * n, count)));
      }
    }
    op.slot_bias = optional_kept(3);
    op.slot_scale = optional_kept(3);
    return op;
  }

  Elementwise elementwise() {
    Elementwise op{columns(), columns()};
    op.steps = in.list([&] {
      Elementwise::Step step{in.choice(simd::Function::kKeepWhere)};
      if (in.flag()) step.operand = columns();
      step.constant = optional_kept(1);
      return step;
    });
    return op;
  }

  Op op() {
    // In the order of the types in `Op`.
    const std::function<Op()> readers[] = {
        [&] { return linear(); },
        [&] { return conv(); },
        [&] { return Norm{columns(), columns(), in.number(), optional_kept(1), optional_kept(1)}; },
        [&] { return Activate{columns(), activation()}; },
        [&] { return Copy{columns(), columns(), in.flag()}; },
        [&] { return AddPosition{columns(), kept(2), position_index()}; },
        [&] { return Append{columns(), columns(), in.integer()}; },
        [&] { return attend(); },
        [&] {
          return Gate{columns(), columns(), columns(), in.flag(), in.choice(simd::Keep::kAll)};
        },
        [&] { return Carry{columns(), in.flag()}; },
        [&] { return elementwise(); },
        [&] { return Reduce{columns(), columns(), in.flag()}; },
        [&] { return Gather{columns(), columns(), in.indices(), kept(1)}; },
        [&] { return Lookup{columns(), columns(), kept(2)}; },
        [&] { return Position{columns(), position_index()}; },
        [&] { return Delay{columns(), columns(), in.integer()}; },
        [&] { return Scan{columns(), columns(), columns()}; }};
    static_assert(std::size(readers) == std::variant_size_v<Op>);
    return readers[in.choice(std::size(readers) - 1)]();
  }

  // The parts of a program that hold weights.
  struct Weights {
    Stage encode, token, window, final;
    std::span<const float> padding;
  };

  Weights weights() {
    const auto stage = [&] { return Stage{in.list([&] { return op(); }), in.integer()}; };
    return {stage(), stage(), stage(), stage(), optional_kept(2)};
  }
};

std::unique_ptr<Program> program_from(Stream& in, std::size_t n_bytes, const simd::Kernels& kernels,
                                      Precision precision) {
  auto result = std::make_unique<Program>(kernels, n_bytes + n_bytes / 16, precision);
  Program& program = *result;
  program.caches = caches_from(in);
  ProgramReader reader{in, program};
  auto [encode, token, window, final, padding] = reader.weights();
  program.encode = std::move(encode);
  program.token = std::move(token);
  program.window = std::move(window);
  program.final = std::move(final);
  program.padding = padding;
  program.n_inputs = in.integer();
  program.tokens = in.list([&] { return reader.columns(); });
  program.n_kept = in.integer();
  program.n_carried = in.integer();
  program.outputs = reader.columns();
  program.context = in.integer();
  program.window_steps = in.integer();
  program.sliding = in.flag();
  program.n_action_tokens = in.integer();
  program.prefix = in.flag();
  program.finish();
  return result;
}

}  // namespace

std::unique_ptr<Program> read_program(Bytes bytes, const simd::Kernels& kernels,
                                      Precision precision) {
  Stream in(bytes);
  std::unique_ptr<Program> program = program_from(in, bytes.size(), kernels, precision);
  in.expect_end();
  return program;
}

TokenProgram read_token_program(Bytes bytes, const simd::Kernels& kernels, Precision precision) {
  Stream in(bytes);
  TokenProgram program{program_from(in, bytes.size(), kernels, precision)};
  ProgramReader reader{in, *program.blocks};
  program.embeddings = reader.kept(3);
  program.positions = reader.kept(2);
  program.heads = in.list([&] { return reader.linear().groups[0]; });
  in.expect_end();
  return program;
}

bool refill_program(Program& program, Bytes bytes) {
  Stream in(bytes);
  if (caches_from(in) != program.caches) return false;
  program.rewind();
  ProgramReader{in, program}.weights();
  return true;
}

}  // namespace fastdt
