// Loops over a model's dicts and small tensors, of which a step looks at thousands, several times.
#include "binding.hpp"
#include "kernels/copy.hpp"

namespace instep::python {
namespace {

/// What some dicts held at one moment.
class Tables {
 public:
  explicit Tables(const py::list& tables) : tables_(tables) {
    ends_.reserve(tables.size());
    for (const py::handle table : tables) {
      for (const auto [key, value] : as_dict(table)) {
        entries_.emplace_back(py::reinterpret_borrow<py::object>(key),
                              py::reinterpret_borrow<py::object>(value));
      }
      ends_.push_back(entries_.size());
    }
  }

  /// The numbers of those that hold other objects now.
  [[nodiscard]] std::vector<std::size_t> changed() const {
    std::vector<std::size_t> found;
    for (std::size_t number = 0; const py::handle table : tables_) {
      const py::dict now = as_dict(table);
      auto entry = entries_of(number).begin();
      bool is_same = now.size() == entries_of(number).size();
      for (auto each = now.begin(); is_same && each != now.end(); ++each) {
        is_same = each->second.is((entry++)->second);
      }
      if (!is_same) found.push_back(number);
      ++number;
    }
    return found;
  }

  [[nodiscard]] py::dict before(std::size_t number) const {
    py::dict table;
    for (const auto& [key, value] : entries_of(number)) table[key] = value;
    return table;
  }

 private:
  using Entry = std::pair<py::object, py::object>;

  /// A scripted module's tables only look like dicts.
  static py::dict as_dict(py::handle table) {
    if (py::isinstance<py::dict>(table)) return py::reinterpret_borrow<py::dict>(table);
    return {table.attr("items")()};
  }

  [[nodiscard]] std::span<const Entry> entries_of(std::size_t number) const {
    const std::size_t first = number == 0 ? 0 : ends_.at(number - 1);
    return std::span(entries_).subspan(first, ends_.at(number) - first);
  }

  py::list tables_;
  std::vector<Entry> entries_;
  std::vector<std::size_t> ends_;
};

/// Between `flat` and pieces of CPU memory, which are given by their addresses and sizes.
template <bool Gathers>
void copy_pieces(const py::list& addresses, const std::vector<std::size_t>& sizes,
                 py::handle flat) {
  const View view(flat);
  std::span<std::byte> rest = view.bytes();
  if (addresses.size() != sizes.size() || std::reduce(sizes.begin(), sizes.end()) != rest.size()) {
    throw py::value_error("the pieces do not fill the tensor");
  }
  for (auto size = sizes.begin(); const py::handle address : addresses) {
    const std::span piece(static_cast<std::byte*>(PyLong_AsVoidPtr(address.ptr())), *size++);
    const std::span part = std::exchange(rest, rest.subspan(piece.size())).first(piece.size());
    kernels::copy_bytes(Gathers ? piece : part, Gathers ? part.data() : piece.data());
  }
}

}  // namespace

void bind_tables(py::module_& module) {
  module.def("gather_pieces", copy_pieces<true>);
  module.def("scatter_pieces", copy_pieces<false>);
  py::class_<Tables>(module, "Tables")
      .def(py::init<const py::list&>())
      .def("changed", &Tables::changed)
      .def("before", &Tables::before);
}

}  // namespace instep::python
