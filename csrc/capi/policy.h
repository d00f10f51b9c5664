// What the C interface's handle points to.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "capi/fastdt.h"
#include "engine/actor.h"

struct fastdt_policy {
  fastdt_policy(fastdt::EpisodeRules rules, std::shared_ptr<fastdt::Engine> engine,
                const fastdt_options& options);

  const fastdt_options options;  // with the defaults filled in
  fastdt::Actor actor;
  const std::vector<fastdt_space> spaces;  // the observation's, and then the action's
  const fastdt_info info;

  // One call's arguments and results in the types that an ActCall has. `busy` guards them.
  fastdt::BusyFlag busy;
  std::vector<double> first, executed, action_mask, horizons, targets;
  std::vector<std::int64_t> choices;

  // The names that have been asked for. An image has too many channels to name them all at load.
  mutable std::mutex names_mutex;
  mutable std::map<std::size_t, std::string> observation_names, action_names;
};
