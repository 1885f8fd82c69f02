#include "group/exchange.hpp"

#include <algorithm>

#include "diagnosis/absence.hpp"
#include "instep/detail/overlap.hpp"
#include "kernels/copy.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {
namespace {

constexpr int frames_per_turn = 64;  // Keeps one busy peer from starving the others.

bool wants(const Call& receive, int source, std::int64_t tag) {
  return receive.tag == tag && (receive.root == source || receive.root == any_source);
}

/// The sender's call and site, for the message of a mismatch.
class Note {
 public:
  Note(const Call& send, const Site& runtime_site) {
    const Summary summary(send);
    std::memcpy(bytes_.data(), &summary, sizeof summary);
    const std::span room = std::span(bytes_).subspan(size_);
    size_ += runtime_site.text.empty() ? write_source(send, room)
                                       : runtime_site.text.copy(room.data(), room.size());
  }

  [[nodiscard]] std::string_view bytes() const { return {bytes_.data(), size_}; }

  static std::pair<std::string, std::string> call_and_site(std::string_view bytes) {
    Summary summary;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&summary), sizeof summary));
    return {summary.text(), std::string(bytes)};
  }

 private:
  std::array<char, longest_note> bytes_{};
  std::size_t size_ = sizeof(Summary);
};

/// The memory that an unreceived small message takes, at most.
std::size_t cost_of(std::size_t bytes) { return bytes + (2 * longest_note); }

bool fits(const Frame& frame, const Buffer& data) {
  return frame.dtype == data.dtype && frame.count == data.count &&
         frame.signature == signature_of(data);
}

}  // namespace

Exchange::Exchange(const Context& context)
    : group_state_(context.group_state),
      peers_(context.group_state.everyone().size()),
      most_unreceived_(std::max(tuning::least_unreceived_bytes_a_peer,
                                tuning::unreceived_bytes / peers_.size())) {
  for (const int rank : group_state_.everyone()) peer(rank).link = &context.engine.link(rank);
}

void Exchange::end(Request request, std::exception_ptr error) {
  request.error = std::move(error);
  ended_.push_back(std::move(request));
  --open_;
}

void Exchange::save_sends_from(const Call& receive) {
  std::span<const std::byte> written = receive.destination;
  if (written.empty()) written = {receive.output.whole().data, receive.output.whole().bytes()};
  const auto save = [overwritten = Footprint(written.data(), written.size(), true)](Request& send) {
    const ConstBuffer& data = send.task->call.input.whole();
    if (send.copy.empty() && overwritten.overlaps({data.data, data.bytes(), false})) {
      send.copy.assign(data.data, data.data + data.bytes());
    }
  };
  for (Peer& to : peers_) {
    std::ranges::for_each(to.unsent, save);
    for (auto& [offer, send] : to.offered) save(send);
    for (auto& [offer, send] : to.sending) save(send);
  }
}

void Exchange::post(std::shared_ptr<Task> task) {
  const Call& call = task->call;
  if (call.operation == Operation::receive && !idle()) save_sends_from(call);
  Request request{.task = std::move(task)};
  ++open_;
  if (call.operation == Operation::send) {
    Peer& to = peer(call.root);
    if (to.unreceived > most_unreceived_ / 2) read(call.root);  // For its credits.
    if (!to.unsent.empty() || !try_first_frame(to, request)) {
      to.unsent.push_back(std::move(request));
    }
    return;
  }
  const auto arrival = std::ranges::find_if(
      arrivals_, [&](const Arrival& each) { return wants(call, each.source, each.frame.tag); });
  if (arrival == arrivals_.end()) {
    receives_.push_back(std::move(request));
    return;
  }
  match(std::move(request), arrival->source, {arrival->frame, arrival->payload, arrival->note},
        arrival->offer);
  write(peer(arrival->source));
  arrivals_.erase(arrival);
}

bool Exchange::try_announce(Peer& to, const Call& send, const std::byte* from,
                            const Site& runtime_site, bool eager) {
  const ConstBuffer& data = send.input.whole();
  const std::span payload(from, eager ? data.bytes() : 0);
  const Note note(send, runtime_site);
  const Frame frame{.kind = eager ? Frame::Kind::message : Frame::Kind::offer,
                    .dtype = data.dtype,
                    .note_bytes = static_cast<std::uint16_t>(note.bytes().size()),
                    .payload_bytes = static_cast<std::uint32_t>(payload.size()),
                    .tag = send.tag,
                    .count = data.count,
                    .signature = signature_of(data)};
  if (!to.link->try_send({frame, payload, note.bytes()})) return false;
  if (eager) to.unreceived += cost_of(data.bytes());
  return true;
}

bool Exchange::try_send_at_once(const Call& send, const Site& runtime_site) {
  Peer& to = peer(send.root);
  return to.unsent.empty() && is_eager(to, send) &&
         try_announce(to, send, send.input.whole().data, runtime_site, true);
}

bool Exchange::is_eager(const Peer& to, const Call& send) const {
  const std::size_t bytes = send.input.whole().bytes();
  return bytes <= to.link->eager_bytes() && to.unreceived + cost_of(bytes) <= most_unreceived_;
}

void Exchange::credit(Peer& from, std::size_t cost) const {
  from.owed += cost;
  if (from.owed >= most_unreceived_ / 4 &&
      from.link->try_send({{.kind = Frame::Kind::credit, .count = from.owed}, {}, {}})) {
    from.owed = 0;
  }
}

bool Exchange::try_receive_at_once(const Call& receive) {
  if (!idle() || !arrivals_.empty()) return false;
  Link& link = *peer(receive.root).link;
  std::optional<Packet> packet;
  spin_until([&] { return (packet = link.peek()).has_value(); }, group_state_.process_state());
  if (!packet) return false;
  const Frame& frame = packet->frame;
  const Buffer& data = receive.output.whole();
  if (frame.kind != Frame::Kind::message || frame.tag != receive.tag || !fits(frame, data)) {
    return false;
  }
  kernels::copy_bytes(packet->payload, data.data);
  link.pop();
  credit(peer(receive.root), cost_of(data.bytes()));
  return true;
}

void Exchange::progress() {
  for (const int rank : group_state_.everyone()) {
    read(rank);
    write(peer(rank));
  }
}

bool Exchange::try_first_frame(Peer& to, Request& request) {
  const Task& task = *request.task;
  const bool eager = is_eager(to, task.call);
  if (!try_announce(to, task.call, request.to_send(), task.runtime_site(), eager)) return false;
  if (eager) {
    end(std::move(request));
  } else {
    to.offered.emplace(to.offers_sent++, std::move(request));
  }
  return true;
}

void Exchange::write(Peer& to) {
  credit(to, 0);
  while (!to.accepts.empty() &&
         to.link->try_send({{.kind = Frame::Kind::accept, .tag = to.accepts.front()}, {}, {}})) {
    to.accepts.pop_front();
  }
  while (!to.unsent.empty() && try_first_frame(to, to.unsent.front())) to.unsent.pop_front();
  if (!to.sending.empty()) stream(to);
  for (; !to.unsettled.empty() && to.link->settled(); to.unsettled.pop_front()) {
    end(std::move(to.unsettled.front()));
  }
}

void Exchange::stream(Peer& to) {
  for (int turn = 0; turn < frames_per_turn && !to.sending.empty(); ++turn) {
    auto& [offer, request] = *to.sending.begin();
    const ConstBuffer& data = request.task->call.input.whole();
    const std::size_t bytes =
        std::min(to.link->piece_bytes(data.bytes()), data.bytes() - request.moved);
    const Frame frame{.kind = Frame::Kind::data,
                      .payload_bytes = static_cast<std::uint32_t>(bytes),
                      .tag = offer};
    if (!to.link->try_send({frame, {request.to_send() + request.moved, bytes}, {}})) return;
    ++pieces_moved_;
    request.moved += bytes;
    if (request.moved == data.bytes()) {
      to.unsettled.push_back(std::move(request));
      to.sending.erase(to.sending.begin());
    }
  }
}

/// Returns whether there may be more.
bool Exchange::read(int source) {
  Link& link = *peer(source).link;
  for (int turn = 0; turn < frames_per_turn; ++turn) {
    const std::optional<Packet> packet = link.peek();
    if (!packet) return false;
    take(source, *packet);
    link.pop();
  }
  group_state_.own_slot().bell.ring();  // So that a waiter comes back for the rest.
  return true;
}

void Exchange::take(int source, const Packet& packet) {
  Peer& from = peer(source);
  const Frame& frame = packet.frame;
  if (frame.kind == Frame::Kind::credit) {
    from.unreceived -= frame.count;
    return;
  }
  // The request that an accept or a piece refers to may have been given up meanwhile.
  if (frame.kind == Frame::Kind::accept) {
    from.sending.insert(from.offered.extract(frame.tag));
    return;
  }
  if (frame.kind == Frame::Kind::data) {
    const auto found = from.receiving.find(frame.tag);
    if (found == from.receiving.end()) return;
    Request& request = found->second;
    const Buffer& data = request.task->call.output.whole();
    kernels::copy_bytes(packet.payload, data.data + request.moved);
    ++pieces_moved_;
    request.moved += packet.payload.size();
    if (request.moved == data.bytes()) end(std::move(from.receiving.extract(found).mapped()));
    return;
  }
  const std::int64_t offer = frame.kind == Frame::Kind::offer ? from.offers_seen++ : 0;
  const auto receive = std::ranges::find_if(
      receives_, [&](const Request& each) { return wants(each.task->call, source, frame.tag); });
  if (receive == receives_.end()) {
    arrivals_.push_back({source,
                         frame,
                         offer,
                         {packet.payload.begin(), packet.payload.end()},
                         std::string(packet.note)});
    return;
  }
  match(std::move(*receive), source, packet, offer);
  receives_.erase(receive);
}

void Exchange::match(Request receive, int source, const Packet& packet, std::int64_t offer) {
  const Buffer& data = receive.task->call.output.whole();
  const Frame& frame = packet.frame;
  receive.task->source = source;
  if (!fits(frame, data)) {
    const Failure failure = group_state_.record(mismatch(*receive.task, source, packet.note));
    end(std::move(receive), failure.error());
  } else if (frame.kind == Frame::Kind::message) {
    kernels::copy_bytes(packet.payload, data.data);
    credit(peer(source), cost_of(data.bytes()));
    end(std::move(receive));
  } else {
    peer(source).accepts.push_back(offer);
    peer(source).receiving.emplace(offer, std::move(receive));
  }
}

Failure Exchange::mismatch(const Task& receive, int source, std::string_view note) const {
  const auto [call, site] = Note::call_and_site(note);
  const int rank = group_state_.me().rank;
  return explain_message_mismatch(
      group_state_.name(), {source, group_state_.identity(source).job_rank, call, site},
      {rank, group_state_.identity(rank).job_rank, describe(receive.call), receive.site().text});
}

template <class ErrorOf>
void Exchange::end_all(Peer& with, ErrorOf error_of) {
  const auto fail = [&](Request& request) {
    std::exception_ptr error = error_of(*request.task);
    end(std::move(request), std::move(error));
  };
  for (auto* listed : {&with.unsent, &with.unsettled}) {
    for (Request& request : std::exchange(*listed, {})) fail(request);
  }
  for (auto* numbered : {&with.offered, &with.sending, &with.receiving}) {
    for (auto& [offer, request] : std::exchange(*numbered, {})) fail(request);
  }
  with.accepts.clear();
}

void Exchange::give_up_on(const std::vector<Departure>& gone) {
  const int rank = group_state_.me().rank;
  const auto loss = [&](const Task& task, const std::vector<Departure>& of) {
    const Waiting waiting{rank, group_state_.identity(rank).job_rank, group_state_.name(),
                          describe(task.call), task.site().text};
    return explain_loss(waiting, of).error();
  };
  for (const Departure& departure : gone) {
    while (read(departure.rank)) {
    }
    write(peer(departure.rank));
    end_all(peer(departure.rank), [&](const Task& task) { return loss(task, {departure}); });
  }
  const bool alone = !gone.empty() && std::ssize(gone) == group_state_.me().size - 1;
  for (Request& receive : std::exchange(receives_, {})) {
    const int source = receive.task->call.root;
    const auto sender = std::ranges::find(gone, source, &Departure::rank);
    if (sender == gone.end() && !(source == any_source && alone)) {
      receives_.push_back(std::move(receive));
      continue;
    }
    std::exception_ptr error =
        loss(*receive.task, sender == gone.end() ? gone : std::vector{*sender});
    end(std::move(receive), std::move(error));
  }
}

void Exchange::fail_all(const std::exception_ptr& error) {
  for (Peer& each : peers_) end_all(each, [&](const Task&) { return error; });
  for (Request& receive : std::exchange(receives_, {})) end(std::move(receive), error);
}

std::optional<Envelope> Exchange::find(const Ranks& sources, std::int64_t tag) const {
  for (const Arrival& arrival : arrivals_) {
    if (arrival.frame.tag == tag && std::ranges::count(sources, arrival.source) > 0) {
      return Envelope{arrival.source, arrival.frame.dtype, arrival.frame.count};
    }
  }
  return std::nullopt;
}

bool Exchange::is_matched(const Task& task) const {
  const auto is_it = [&](const Request& request) { return request.task.get() == &task; };
  if (task.call.operation == Operation::receive) return std::ranges::none_of(receives_, is_it);
  const Peer& to = peers_[static_cast<std::size_t>(task.call.root)];
  return std::ranges::none_of(to.unsent, is_it) &&
         std::ranges::none_of(to.offered, [&](const auto& entry) { return is_it(entry.second); });
}

}  // namespace instep::detail
