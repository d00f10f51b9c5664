// How every check of a program refuses it.
#pragma once

#include <stdexcept>
#include <string>

namespace fastdt {

inline void require_valid(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("malformed program: bad ") + what);
}

}  // namespace fastdt
