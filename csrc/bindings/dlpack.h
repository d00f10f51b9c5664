// Views a tensor as a NumPy array. `Tensor.numpy` goes through PyTorch's dispatcher. Once a pause
// has emptied the caches, just loading that code takes half as long as a step.
#pragma once

#include <pybind11/numpy.h>

#include <cstdint>
#include <vector>

namespace fastdt {

namespace py = pybind11;

// The layout that the DLPack standard gives the content of a "dltensor" capsule.
struct DlTensor {
  const char* data;
  std::int32_t device_type, device_id, n_dims;
  std::uint8_t type_code, n_bits;
  std::uint16_t n_lanes;
  const std::int64_t *shape, *strides;  // strides count items, and are null if it is contiguous
  std::uint64_t byte_offset;
};

// None unless the tensor is in the CPU's memory and has one of the usual types.
inline py::object array_of(const py::capsule& capsule) {
  const auto* tensor = static_cast<DlTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw py::error_already_set();
  constexpr int kCpu = 1, kInt = 0, kUnsigned = 1, kFloat = 2, kBool = 6;
  if (tensor->device_type != kCpu || tensor->n_lanes != 1 || !tensor->data) return py::none();

  const auto view_as = [&]<typename T>(T) -> py::object {
    std::vector<py::ssize_t> shape(tensor->shape, tensor->shape + tensor->n_dims), strides;
    for (int i = 0; tensor->strides && i < tensor->n_dims; ++i) {
      strides.push_back(tensor->strides[i] * sizeof(T));
    }
    const void* data = tensor->data + tensor->byte_offset;
    return py::array(py::dtype::of<T>(), std::move(shape), std::move(strides), data, capsule);
  };
  const auto is = [&](int code, int bits) {
    return tensor->type_code == code && tensor->n_bits == bits;
  };
  if (is(kFloat, 32)) return view_as(0.f);
  if (is(kFloat, 64)) return view_as(0.);
  if (is(kInt, 64)) return view_as(std::int64_t{});
  if (is(kInt, 32)) return view_as(std::int32_t{});
  if (is(kUnsigned, 8)) return view_as(std::uint8_t{});
  if (is(kBool, 8)) return view_as(false);
  return py::none();
}

}  // namespace fastdt
