// Turns exceptions into the C interface's statuses and messages.
#pragma once

#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#include "capi/fastdt.h"
#include "engine/actor.h"

namespace fastdt {

// A failure whose status its type would not tell.
struct StatusError : std::runtime_error {
  StatusError(fastdt_status status, const std::string& message)
      : runtime_error(message), status(status) {}
  fastdt_status status;
};

// A fixed array, so that running out of memory can be reported too.
inline thread_local char last_error[1024];

template <typename Work>
fastdt_status guarded(const Work& work) noexcept {
  const auto fail = [](fastdt_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
  };
  try {
    work();
    return FASTDT_OK;
  } catch (const StatusError& error) {
    return fail(error.status, error.what());
  } catch (const SwapError& error) {
    return fail(FASTDT_CANNOT_SWAP, error.what());
  } catch (const BusyError& error) {
    return fail(FASTDT_BUSY, error.what());
  } catch (const std::invalid_argument& error) {
    return fail(FASTDT_INVALID_ARGUMENT, error.what());
  } catch (const std::length_error& error) {
    return fail(FASTDT_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return fail(FASTDT_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(FASTDT_SYSTEM_ERROR, error.what());
  }
}

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <typename T>
T& given(T* pointer, const char* name) {
  if (!pointer) throw std::invalid_argument(std::string(name) + " is NULL");
  return *pointer;
}

// A C caller may have stored any number in an enum.
template <typename Enum>
bool is_up_to(const Enum& value, Enum last) {
  std::underlying_type_t<Enum> number;
  std::memcpy(&number, &value, sizeof number);
  return number <= last;
}

inline void require_size(const char* name, std::size_t size, std::size_t expected) {
  if (size == expected) return;
  throw std::invalid_argument(std::string(name) + " is " + std::to_string(size) + ", expected " +
                              std::to_string(expected));
}

}  // namespace fastdt
