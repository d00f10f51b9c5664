// Turns whatever a caller passes into plain arrays, or says what is wrong with it.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fastdt {

namespace py = pybind11;

using Shape = std::span<const py::ssize_t>;

inline constexpr int kPlain = int{py::array::c_style} | py::detail::npy_api::NPY_ARRAY_ALIGNED_;

template <typename T>
using Plain = py::array_t<T, kPlain | py::array::forcecast>;

template <typename T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

inline std::span<const std::byte> view_of(const py::bytes& bytes) {
  return std::as_bytes(std::span(std::string_view(bytes)));
}

inline std::string describe(Shape shape) {
  std::string text;
  for (const py::ssize_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

inline Shape shape_of(const py::array& array) {
  return {array.shape(), static_cast<std::size_t>(array.ndim())};
}

// Converts `value` to an array of booleans, integers or floats, and keeps its layout.
inline py::array numbers(py::handle value, const char* name) {
  py::array array = py::isinstance<py::array>(value) ? py::reinterpret_borrow<py::array>(value)
                                                     : py::array::ensure(value);
  if (!array && py::hasattr(value, "detach")) {  // a tensor that NumPy cannot view as it is
    py::object tensor = value.attr("detach")().attr("cpu")();
    array = py::array::ensure(tensor);
    if (!array) array = py::array::ensure(tensor.attr("float")());
  }
  if (!array) throw py::value_error(std::string(name) + " is not a rectangular array of numbers");
  if (std::string_view("fiub").find(array.dtype().kind()) == std::string_view::npos) {
    throw py::type_error(std::string(name) + " must hold real numbers, but got " +
                         Py_TYPE(value.ptr())->tp_name + " of dtype " +
                         py::str(array.dtype()).cast<std::string>());
  }
  return array;
}

// Calls use(values) if the array has one of the usual types.
template <typename Use>
void with_values(const py::array& array, const Use& use) {
  const auto try_as = [&]<typename Given>(Given) {
    if (!py::isinstance<py::array_t<Given>>(array)) return false;
    use(static_cast<const Given*>(array.data()));
    return true;
  };
  try_as(0.f) || try_as(std::int64_t{}) || try_as(0.) || try_as(std::uint8_t{}) || try_as(false) ||
      try_as(std::int32_t{});
}

// An optional argument that has the shape `item` for each row. Without `n_rows`, it has no axis for
// rows. A single number is used for every row.
class PerRow {
 public:
  PerRow(py::handle value, const char* name, std::optional<py::ssize_t> n_rows, Shape item = {}) {
    if (value.is_none()) return;
    if (!n_rows && item.empty() && (PyFloat_Check(value.ptr()) || PyBool_Check(value.ptr()))) {
      number_ = PyFloat_AsDouble(value.ptr());
      data_ = &number_;
      return;
    }
    Plain<double> array(numbers(value, name));
    if (n_rows && item.empty() && array.ndim() == 0) {
      const double number = *array.data();
      array = Plain<double>(*n_rows);
      std::fill_n(array.mutable_data(), *n_rows, number);
    }
    require_shape(array, name, n_rows, item);
    data_ = array.data();
    owner_ = std::move(array);
  }
  PerRow(const PerRow&) = delete;

  const double* data() const { return data_; }

  static void require_shape(const py::array& array, const char* name,
                            std::optional<py::ssize_t> n_rows, Shape item) {
    const Shape shape = shape_of(array);
    if (shape.size() == item.size() + n_rows.has_value() && (!n_rows || shape[0] == *n_rows) &&
        std::ranges::equal(shape.last(item.size()), item)) {
      return;
    }
    std::vector<py::ssize_t> expected(item.begin(), item.end());
    if (n_rows) expected.insert(expected.begin(), *n_rows);
    const bool has_batch_axis = !n_rows && shape.size() == item.size() + 1;
    throw py::value_error(std::string(name) + " has shape " + describe(shape) + ", expected " +
                          describe(expected) +
                          (has_batch_axis ? "; for a batch, load the policy with num_envs" : ""));
  }

 private:
  py::object owner_;
  double number_;
  const double* data_ = nullptr;
};

}  // namespace fastdt
