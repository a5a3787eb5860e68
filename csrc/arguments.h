// Reads a kernel's arguments from Python, by their C++ types.
//
// A pointer comes as an address, and an enum as an int. A struct comes as a sequence of all its
// fields in order, where a base is one field and an array is one for each element. A pointer to
// structs may also come as a list of them.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace halfwise {

namespace nb = nanobind;

// Owns the structs that came in lists.
using Lists = std::vector<std::shared_ptr<void>>;

template <class T>
T read(nb::handle value, Lists& lists);

// Takes the type of whichever field it initialises.
struct Field {
  nb::handle value;
  Lists& lists;
  template <class T>
  operator T() const {
    return read<T>(value, lists);
  }
};

template <size_t>
using FieldAt = Field;

// Whether `T` has a field after those that `Places` numbers.
template <class T, class Places, class = void>
constexpr bool kHasMore = false;
template <class T, size_t... kPlaces>
constexpr bool
    kHasMore<T, std::index_sequence<kPlaces...>,
             std::void_t<decltype(T{std::declval<FieldAt<kPlaces>>()..., std::declval<Field>()})>> =
        true;

template <class T, size_t... kPlaces>
T read_struct(const nb::tuple& fields, Lists& lists) {
  if constexpr (kHasMore<T, std::index_sequence<kPlaces...>>) {
    return read_struct<T, kPlaces..., sizeof...(kPlaces)>(fields, lists);
  } else {
    if (fields.size() != sizeof...(kPlaces)) {
      throw nb::type_error("a kernel's argument has the wrong number of fields");
    }
    return T{Field{fields[kPlaces], lists}...};
  }
}

template <class T>
T read(nb::handle value, Lists& lists) {
  if constexpr (std::is_pointer_v<T>) {
    using Item = std::remove_pointer_t<T>;
    if constexpr (std::is_class_v<Item> && std::is_const_v<Item>) {
      if (nb::isinstance<nb::list>(value)) {
        const auto items = std::make_shared<std::vector<std::remove_const_t<Item>>>();
        lists.push_back(items);
        items->reserve(nb::len(value));
        for (nb::handle item : value)
          items->push_back(read<std::remove_const_t<Item>>(item, lists));
        return items->data();
      }
    }
    return reinterpret_cast<T>(read<uintptr_t>(value, lists));
  } else if constexpr (std::is_enum_v<T>) {
    return T(read<int>(value, lists));
  } else if constexpr (std::is_class_v<T>) {
    return read_struct<T>(nb::tuple(value), lists);
  } else {
    T number;
    if (!nb::try_cast(value, number))
      throw nb::type_error("a kernel's argument has the wrong type");
    return number;
  }
}

}  // namespace halfwise
