// The C functions that make and free policies, and swap their models.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>
#include <system_error>

#include "capi/errors.h"
#include "capi/policy.h"
#include "engine/cpu_engine.h"
#include "program/file.h"
#include "program/reader.h"

namespace fastdt {
namespace {

constexpr int kMaxEnvs = 1 << 20;

const simd::Kernels& fastest_kernels() { return *simd::available_kernels().front(); }

fastdt_options with_defaults(const fastdt_options* given) {
  fastdt_options options = given ? *given : fastdt_options{};
  require(options.num_envs >= 0 && options.num_envs <= kMaxEnvs,
          "num_envs must be between 1 and 1,048,576");
  require(is_up_to(options.precision, FASTDT_INT8), "precision is not a fastdt_precision");
  require(is_up_to(options.sampling, FASTDT_SAMPLE), "sampling is not a fastdt_sampling");
  if (options.num_envs == 0) options.num_envs = 1;
  if (options.threads == 0) options.threads = 1;
  if (options.memory_limit == 0) options.memory_limit = usable_memory() / 2;
  if (!options.has_seed) {
    std::random_device device;
    options.seed = std::uint64_t{device()} << 32 | device();
  }
  return options;
}

struct Contents {
  EpisodeRules rules;
  std::unique_ptr<Program> program;
};

Contents parse(Bytes bytes, const std::string& name, const fastdt_options& options) {
  try {
    auto [rules, code] = read_program_file(bytes);
    auto program = read_program(code, fastest_kernels(), Precision(options.precision));
    require_valid(rules.n_inputs() == program->n_inputs &&
                      rules.n_outputs() == program->outputs.width && !rules.reads_rewards &&
                      (!rules.sample || rules.gives_distribution()),
                  "rules");
    return {std::move(rules), std::move(program)};
  } catch (const std::invalid_argument& error) {
    throw StatusError(FASTDT_BAD_FILE, "cannot load " + name + ": " + error.what());
  }
}

Contents read_memory(const void* data, std::size_t n_bytes, const fastdt_options& options) {
  Bytes bytes(&given(static_cast<const std::byte*>(data), "data"), n_bytes);
  std::vector<std::byte> aligned;
  if (reinterpret_cast<std::uintptr_t>(data) % 4 != 0) {
    require_memory(n_bytes);
    bytes = aligned = {bytes.begin(), bytes.end()};
  }
  return parse(bytes, "the data", options);
}

// The file is read and not mapped: a mapping would crash the process if the file were truncated.
Contents read_file(const char* path, const fastdt_options& options) {
  const std::string name = &given(path, "path");
  const auto unreadable = [&](const std::string& cause) {
    return StatusError(FASTDT_CANNOT_READ, "cannot read " + name + ": " + cause);
  };
  const struct Descriptor {
    int number;
    ~Descriptor() {
      if (number >= 0) close(number);
    }
  } file{open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};  // opening a pipe must not wait
  struct stat status;
  if (file.number < 0 || fstat(file.number, &status) != 0) {
    throw unreadable(std::generic_category().message(errno));
  }
  if (!S_ISREG(status.st_mode)) {
    throw unreadable("it is not a file; `fastdt convert SOURCE policy.fastdt` writes one");
  }
  require_memory(status.st_size);
  const LazyMemory memory(status.st_size);
  const std::span bytes(static_cast<std::byte*>(memory.data()), status.st_size);
  std::size_t n_read = 0;
  while (n_read < bytes.size()) {
    const ssize_t n = read(file.number, &bytes[n_read], bytes.size() - n_read);
    if (n == 0) break;
    if (n < 0 && errno != EINTR) throw unreadable(std::generic_category().message(errno));
    n_read += std::max<ssize_t>(n, 0);
  }
  return parse(bytes.first(n_read), name, options);
}

std::vector<fastdt_space> spaces_of(const EpisodeRules& rules) {
  std::vector<fastdt_space> spaces;
  const auto add = [&](const Space& space, std::size_t offset) {
    spaces.push_back({space.name.c_str(), fastdt_space_kind(space.kind), int(space.shape.size()),
                      space.shape.data(), offset, std::size_t(space.size()), space.choices.data(),
                      space.start.data()});
    return offset + space.size();
  };
  for (std::size_t offset = 0; const Space& space : rules.observation_spaces)
    offset = add(space, offset);
  add(rules.action_space, 0);
  return spaces;
}

std::shared_ptr<Engine> engine_for(std::unique_ptr<Program> program,
                                   const fastdt_options& options) {
  return std::make_shared<CpuEngine>(std::move(program), options.num_envs, options.threads,
                                     background_of(!options.manual_prefill, options.busy_wait));
}

fastdt_status load(const fastdt_options* chosen, fastdt_policy** result, const auto& read) {
  return guarded([&] {
    given(result, "policy") = nullptr;
    const fastdt_options options = with_defaults(chosen);
    const MemoryBudget budget(options.memory_limit);
    auto [rules, program] = read(options);
    if (options.sampling != FASTDT_AS_STORED) rules.sample = options.sampling == FASTDT_SAMPLE;
    require(!rules.sample || rules.gives_distribution(),
            "sampling needs a distribution, and this model gives none");
    auto policy = std::make_unique<fastdt_policy>(std::move(rules),
                                                  engine_for(std::move(program), options), options);
    policy->actor.warm_up();
    policy->actor.restart(options.seed);
    *result = policy.release();
  });
}

fastdt_status swap(fastdt_policy* policy, const auto& read) {
  return guarded([&] {
    const fastdt_options& options = given(policy, "policy").options;
    const MemoryBudget budget(options.memory_limit);
    auto [rules, program] = read(options);
    policy->actor.check_swap(rules);
    policy->actor.swap(std::move(rules), engine_for(std::move(program), options));
  });
}

}  // namespace
}  // namespace fastdt

using namespace fastdt;

fastdt_policy::fastdt_policy(EpisodeRules rules, std::shared_ptr<Engine> engine,
                             const fastdt_options& options)
    : options(options),
      actor(std::move(rules), std::move(engine), options.num_envs, options.deadline),
      spaces(spaces_of(actor.rules)),
      info{.num_envs = options.num_envs,
           .n_obs = std::size_t(actor.rules.observation_size()),
           .n_action = spaces.back().size,
           .n_choices = actor.rules.discrete() ? actor.rules.n_actions : 0,
           .obs_rank = int(actor.rules.observation_shape.size()),
           .obs_shape = actor.rules.observation_shape.data(),
           .kernels = fastest_kernels().name,
           .n_obs_spaces = int(spaces.size() - 1),
           .obs_spaces = spaces.data(),
           .action_space = &spaces.back()} {
  claim_memory(8. * options.num_envs * (2 * info.n_action + info.n_choices + 3));
  for (auto* values : {&first, &horizons, &targets}) values->resize(options.num_envs);
  executed.resize(options.num_envs * info.n_action);
  choices.resize(options.num_envs * info.n_action);
  action_mask.resize(std::size_t(options.num_envs) * info.n_choices);
}

fastdt_status fastdt_load(const char* path, const fastdt_options* options, fastdt_policy** policy) {
  return load(options, policy, [&](const auto& options) { return read_file(path, options); });
}

fastdt_status fastdt_load_memory(const void* data, size_t n_bytes, const fastdt_options* options,
                                 fastdt_policy** policy) {
  return load(options, policy,
              [&](const auto& options) { return read_memory(data, n_bytes, options); });
}

fastdt_status fastdt_swap(fastdt_policy* policy, const char* path) {
  return swap(policy, [&](const auto& options) { return read_file(path, options); });
}

fastdt_status fastdt_swap_memory(fastdt_policy* policy, const void* data, size_t n_bytes) {
  return swap(policy, [&](const auto& options) { return read_memory(data, n_bytes, options); });
}

void fastdt_free(fastdt_policy* policy) { delete policy; }
