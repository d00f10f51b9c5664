// Python classes that only C++ can construct.
#pragma once

#include <pybind11/pybind11.h>

namespace fastdt {

// Defines a class that has no `__new__`. Otherwise Python could call methods on an object whose C++
// constructor never ran.
template <typename T, typename... Holder>
pybind11::class_<T, Holder...> sealed(pybind11::module_& module, const char* name) {
  const pybind11::custom_type_setup forbid_new(
      [](PyHeapTypeObject* type) { type->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; });
  return pybind11::class_<T, Holder...>(module, name, pybind11::is_final(), forbid_new);
}

}  // namespace fastdt
