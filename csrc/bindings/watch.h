// Quick ways to tell that Python objects and arrays are as they were.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "bindings/dlpack.h"
#include "bindings/gil.h"
#include "simd/kernels.h"

namespace fastdt {

namespace py = pybind11;

// The start of the table in DLPack's `__dlpack_c_exchange_api__` capsule.
struct DlExchangeApi {
  std::uint32_t major, minor;
  const void *previous, *allocate, *export_managed, *import_managed;
  int (*view)(void* tensor, DlTensor* result);
};

// Calls note(word) with the words that identify each object's state. These are its class, and then
// the addresses of a container's items, a class's version, or an array's or a tensor's layout.
template <typename Note>
void note_states(const py::tuple& objects, const py::tuple& tensors, const DlExchangeApi& api,
                 const Note& note) {
  const auto note_layout = [&](const void* data, int n_dims, auto* shape, auto* strides) {
    note(data), note(n_dims);
    for (int i = 0; i < n_dims; ++i) note(shape[i]), note(strides[i]);
  };
  for (const py::handle object : objects) {
    PyObject* self = object.ptr();
    note(Py_TYPE(self));
    if (PyDict_Check(self)) {
      note(PyDict_GET_SIZE(self));
      if (PyDict_GET_SIZE(self) == 0) continue;
      PyObject *key, *value;
      for (Py_ssize_t place = 0; PyDict_Next(self, &place, &key, &value);) note(key), note(value);
    } else if (PyList_Check(self)) {
      note(PyList_GET_SIZE(self));
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self); ++i) note(PyList_GET_ITEM(self, i));
    } else if (PyAnySet_Check(self)) {
      note(PySet_GET_SIZE(self));
      for (const py::handle item : object) note(item.ptr());
    } else if (PyType_Check(self)) {
      // Python gives a class a new version when an attribute of it or of a base is set.
      auto* type = reinterpret_cast<PyTypeObject*>(self);
      PyUnstable_Type_AssignVersionTag(type);
      note(type->tp_version_tag);
    } else if (py::isinstance<py::array>(object)) {
      const auto array = py::reinterpret_borrow<py::array>(object);
      note(array.dtype().num());
      note_layout(array.data(), array.ndim(), array.shape(), array.strides());
    }
  }
  for (const py::handle tensor : tensors) {
    note(Py_TYPE(tensor.ptr()));
    if (DlTensor view; api.view(tensor.ptr(), &view) == 0) {
      note(view.device_type), note(view.type_code), note(view.n_bits);
      note_layout(view.data + view.byte_offset, view.n_dims, view.shape, view.strides);
    } else {  // it is sparse, or has no memory
      PyErr_Clear();
      note(0);
    }
  }
}

// Whether `record` still describes these objects and tensors. An empty record is filled instead.
// The caller keeps the items of the containers alive, so that no other object takes their address.
inline bool same_values(const py::tuple& objects, const py::tuple& tensors,
                        const py::capsule& exchange_api, const py::bytearray& record) {
  const auto* api =
      static_cast<DlExchangeApi*>(PyCapsule_GetPointer(exchange_api.ptr(), "dlpack_exchange_api"));
  if (!api) throw py::error_already_set();
  std::vector<std::uintptr_t> words;
  words.reserve(record.size() / sizeof words[0]);
  note_states(objects, tensors, *api, [&](auto word) { words.push_back((std::uintptr_t)word); });
  const auto bytes = std::as_bytes(std::span(words));
  if (record.size() == 0) {
    if (PyByteArray_Resize(record.ptr(), bytes.size())) throw py::error_already_set();
    std::memcpy(PyByteArray_AS_STRING(record.ptr()), bytes.data(), bytes.size());
  }
  return record.size() == bytes.size() &&
         std::memcmp(PyByteArray_AS_STRING(record.ptr()), bytes.data(), bytes.size()) == 0;
}

// Prefetches the addresses that are packed into `addresses`. Invalid ones do no harm.
inline void prefetch(const py::bytes& addresses) {
  const std::string_view packed = addresses;
  for (std::size_t i = 0; i + sizeof(void*) <= packed.size(); i += sizeof(void*)) {
    const void* address;
    std::memcpy(&address, &packed[i], sizeof address);
    __builtin_prefetch(address);
  }
}

// Checksums of every byte of some matrices, row by row.
class Fingerprint {
 public:
  explicit Fingerprint(std::vector<py::array> matrices) : owners_(std::move(matrices)) {
    for (const py::array& matrix : owners_) {
      if (matrix.ndim() != 2 || !(matrix.flags() & py::array::c_style)) {
        throw py::value_error("expected contiguous matrices");
      }
      const Rows& rows = rows_.emplace_back(
          Rows{static_cast<const std::byte*>(matrix.data()), std::size_t(matrix.shape(0)),
               std::size_t(matrix.shape(1) * matrix.itemsize()), sums_.size()});
      sums_.resize(sums_.size() + rows.count * rows.n_blocks());
    }
    for_each_block(0, SIZE_MAX, [&](std::size_t block, std::uint64_t sum) { sums_[block] = sum; });
  }

  // Compares the rows in [first, end) of each matrix.
  bool rows_match(std::size_t first, std::size_t end) const {
    bool same = true;
    for_each_block(first, end,
                   [&](std::size_t block, std::uint64_t sum) { same &= sums_[block] == sum; });
    return same;
  }

  bool all_match() const {
    bool same = false;
    without_gil([&] { same = rows_match(0, SIZE_MAX); });
    return same;
  }

 private:
  // The key is as long as a block, and must stay in the first-level cache.
  static constexpr std::size_t kBlockBytes = 4096;
  using Key = std::array<std::uint32_t, kBlockBytes / 4>;

  struct Rows {
    const std::byte* data;
    std::size_t count, bytes, first_block;

    std::size_t n_blocks() const { return (bytes + kBlockBytes - 1) / kBlockBytes; }  // in a row
  };

  static Key random_key() {
    Key key;
    std::ranges::generate(key, std::mt19937(std::random_device()()));
    return key;
  }

  // Calls visit(index, checksum) for each block of these rows.
  template <typename Visit>
  void for_each_block(std::size_t first, std::size_t end, const Visit& visit) const {
    for (const Rows& rows : rows_) {
      std::size_t block = rows.first_block + first * rows.n_blocks();
      for (std::size_t row = first; row < std::min(end, rows.count); ++row) {
        for (std::size_t done = 0; done < rows.bytes; done += kBlockBytes) {
          const std::size_t size = std::min(kBlockBytes, rows.bytes - done);
          visit(block++, kernels_.checksum(rows.data + row * rows.bytes + done, size, key_.data()));
        }
      }
    }
  }

  alignas(64) static inline const Key key_ = random_key();
  const simd::Kernels& kernels_ = *simd::available_kernels().front();
  std::vector<py::array> owners_;
  std::vector<Rows> rows_;
  std::vector<std::uint64_t> sums_;
};

}  // namespace fastdt
