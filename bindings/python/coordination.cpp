// Shared failures, moving values, counters and streams.
#include <deque>

#include "binding.hpp"
#include "call/summary.hpp"
#include "coordination/agree.hpp"
#include "coordination/counter.hpp"
#include "coordination/stream.hpp"
#include "coordination/values.hpp"

namespace instep::python {
namespace {

using detail::Outcome;

Outcome outcome_of(py::handle error) {
  if (error.is_none()) return {};
  if (!py::isinstance(error, PyExc_Exception)) {
    return {Outcome::Kind::interrupted, py::type::of(error).attr("__name__").cast<std::string>()};
  }
  const py::object text = py::module_::import("instep._comm.runtime").attr("describe")(error);
  return {Outcome::Kind::failed, text.cast<std::string>()};
}

/// Runs Python code from inside a protocol, which holds no GIL.
template <class Action>
auto call_back(Action action) {
  const py::gil_scoped_acquire gil;
  try {
    return action();
  } catch (const py::error_already_set& error) {
    // Before Python 3.12, an exception that no Python code has caught lacks its traceback.
    if (error.trace()) error.value().attr("__traceback__") = error.trace();
    Outcome outcome = outcome_of(error.value());
    outcome.error = std::current_exception();
    throw detail::CallbackError(std::move(outcome));
  }
}

py::object remote_error_of(const RemoteError& error) {
  // A reason that was cut short may end in half a character.
  const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
  return py::module_::import("instep._support.errors")
      .attr("RemoteError")(message, py::arg("ranks") = error.ranks());
}

void raise_remote_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const RemoteError& error) {
    const py::object raised = remote_error_of(error);
    PyErr_SetObject(py::type::of(raised).ptr(), raised.ptr());
  }
}

/// Returns the sum of the ranks' counts and whether any raised its flag; neither on a rank that
/// passed an error, and raises it itself.
std::pair<std::uint64_t, bool> agree(Group& group, std::string label, py::handle error,
                                     const std::string& terms, std::uint64_t count, bool flag) {
  const CallOptions options = options_for(std::move(label));
  const Outcome outcome = outcome_of(error);
  return without_gil([&] {
    std::pair<std::uint64_t, bool> all;
    for (const auto& sizes :
         detail::agree(group, outcome, terms, {count, flag ? 1U : 0U}, options)) {
      all = {all.first + sizes[0], all.second || sizes[1] != 0};
    }
    return all;
  });
}

/// Converts between the core and an `instep._comm.packing.Codec`, and holds the memory meanwhile.
class Codec {
 public:
  explicit Codec(py::handle codec) : codec_(codec) {}

  detail::Packed pack(py::handle value) {
    const py::tuple packed = codec_.attr("pack")(value);
    const auto header = sent_.emplace_back(packed[0]).bytes();
    detail::Packed result{{reinterpret_cast<const char*>(header.data()), header.size()}};
    for (const py::handle array : packed[1]) {
      result.segments.push_back(sent_.emplace_back(array).bytes());
    }
    return result;
  }

  /// Runs `protocol(unpacker)` without the GIL.
  template <class Protocol>
  void run(Protocol protocol) {
    const auto allocate = [&](detail::Headers headers) {
      return call_back([&] { return rooms_for(headers); });
    };
    const auto unpack = [&](detail::Headers headers) {
      call_back([&] { codec_.attr("unpack")(listed(headers)); });
    };
    without_gil([&] { protocol(detail::Unpacker{allocate, unpack}); });
  }

 private:
  /// Copies, since a traceback may keep them for longer than the call lasts.
  py::handle listed(detail::Headers headers) {
    for (const std::string_view header : headers.subspan(headers_.size())) {
      const auto copy = py::reinterpret_steal<py::object>(
          PyBytes_FromStringAndSize(header.data(), static_cast<Py_ssize_t>(header.size())));
      if (!copy) throw py::error_already_set();  // py::bytes would hide that it is a MemoryError.
      headers_.append(copy);
    }
    return headers_;
  }

  std::vector<detail::Segments> rooms_for(detail::Headers headers) {
    std::vector<detail::Segments> rooms;
    for (const py::handle arrays : codec_.attr("allocate")(listed(headers))) {
      detail::Segments& room = rooms.emplace_back();
      for (const py::handle array : arrays) room.push_back(received_.emplace_back(array).bytes());
    }
    return rooms;
  }

  py::handle codec_;
  py::list headers_;
  std::deque<ConstView> sent_;
  std::deque<View> received_;
};

detail::Operation operation_named(const std::string& name) {
  using enum detail::Operation;
  for (const auto known : {broadcast, gather, all_gather, scatter, all_to_all}) {
    if (detail::name_of(known) == name) return known;
  }
  throw py::value_error("no operation is called " + name);
}

/// `prepare()` returns the values to send, the root and the terms.
void move_values(Group& group, std::string label, const std::string& operation, py::handle prepare,
                 py::handle python_codec) {
  const CallOptions options = options_for(std::move(label));
  const detail::Operation known = operation_named(operation);
  Codec codec(python_codec);
  const auto pack = [&] {
    const py::tuple given = prepare();
    detail::Outgoing outgoing{.root = given[1].cast<int>(), .terms = given[2].cast<std::string>()};
    for (const py::handle value : given[0]) outgoing.values.push_back(codec.pack(value));
    return outgoing;
  };
  codec.run([&](const detail::Unpacker& unpacker) {
    detail::move_values(group, known, [&] { return call_back(pack); }, unpacker, options);
  });
}

void once(Group& group, bool per_host, py::handle work, py::handle python_codec) {
  const CallOptions options = options_for("once()");
  Codec codec(python_codec);
  const auto pack = [&] { return call_back([&] { return codec.pack(work()); }); };
  codec.run([&](const detail::Unpacker& unpacker) {
    detail::move_once(group, per_host, pack, unpacker, options);
  });
}

/// Runs the collective constructor of T without the GIL. Its last argument comes from a label.
template <class T, class... Arguments>
auto collectively() {
  return py::init([](const Group& group, Arguments... arguments, std::string label) {
    const CallOptions options = options_for(std::move(label));
    return without_gil([&] { return std::make_unique<T>(group, arguments..., options); });
  });
}

using Released = py::call_guard<py::gil_scoped_release>;

void bind_counters(const py::module_& module) {
  using detail::Counter, detail::FailureWatch, detail::WorkQueue;
  py::class_<Counter>(module, "Counter")
      .def(collectively<Counter, int>())
      .def("add", &Counter::add, Released());
  py::class_<WorkQueue>(module, "WorkQueue")
      .def(collectively<WorkQueue, std::int64_t, int>())
      .def("next", &WorkQueue::next, Released())
      .def("cancel", &WorkQueue::cancel, Released());
  py::class_<FailureWatch>(module, "FailureWatch")
      .def(collectively<FailureWatch>())
      .def("report", &FailureWatch::report, Released())
      .def("another_failed", &FailureWatch::another_failed, Released());
}

template <class End>
auto end_of_stream() {
  return py::init(
      [](const Group& group, int root, const std::array<std::int64_t, 3>& tags, std::string label) {
        return End({group, root, tags[0], tags[1], tags[2], options_for(std::move(label))});
      });
}

void bind_streams(const py::module_& module) {
  using detail::StreamReceiver, detail::StreamSender;
  py::class_<StreamSender>(module, "StreamSender")
      .def(end_of_stream<StreamSender>())
      .def("send",
           [](StreamSender& self, std::string_view label, py::handle data) {
             const ConstView view(data);
             without_gil([&] { self.send(label, view.bytes()); });
           })
      .def("wait_for_room", &StreamSender::wait_for_room, Released())
      .def("finish", &StreamSender::finish, Released());
  py::class_<StreamReceiver>(module, "StreamReceiver")
      .def(end_of_stream<StreamReceiver>())
      .def("poll",
           [](StreamReceiver& self, bool blocking) -> py::object {
             const auto found = without_gil([&] { return self.poll(blocking); });
             if (!found) return py::none();
             const auto label = found->label ? py::object(py::bytes(*found->label)) : py::none();
             return py::make_tuple(found->rank, label, found->failed);
           })
      .def("take",
           [](StreamReceiver& self, int rank, py::handle into) {
             const auto room = into.is_none() ? std::nullopt : std::optional(View(into).bytes());
             without_gil([&] { self.take(rank, room); });
           })
      .def("close", &StreamReceiver::close, Released());
}

}  // namespace

void bind_coordination(py::module_& module) {
  py::register_local_exception_translator(raise_remote_error);
  module.def("agree", agree);
  module.def("differing", [](Group& group, std::string label, const std::string& text) {
    const CallOptions options = options_for(std::move(label));
    return without_gil([&] { return detail::differing(group, {}, text, options); });
  });
  module.def("remote_error",
             [](const std::string& label, const std::vector<int>& ranks, const std::string& why) {
               return remote_error_of(detail::remote_error(label, ranks, why));
             });
  module.def("move_values", move_values);
  module.def("once", once);
  module.def("stream_is_full", detail::stream_is_full);
  bind_counters(module);
  bind_streams(module);
}

}  // namespace instep::python
