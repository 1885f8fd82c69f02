#include "group/exchange.hpp"

#include <algorithm>

#include "diagnosis/absence.hpp"
#include "host/wait.hpp"
#include "kernels/copy.hpp"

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

bool is_eager(const Link& link, const Call& send) {
  return send.input.whole().bytes() <= link.eager_bytes();
}

/// Sends the whole message if it is small, and else its offer.
bool try_announce(Link& link, const Call& send, const Site& runtime_site) {
  const ConstBuffer& data = send.input.whole();
  const bool eager = is_eager(link, send);
  const std::span payload(data.data, eager ? data.bytes() : 0);
  const Note note(send, runtime_site);
  const Frame frame{.kind = eager ? Frame::Kind::message : Frame::Kind::offer,
                    .dtype = data.dtype,
                    .note_bytes = static_cast<std::uint16_t>(note.bytes().size()),
                    .payload_bytes = static_cast<std::uint32_t>(payload.size()),
                    .tag = send.tag,
                    .count = data.count,
                    .signature = signature_of(data)};
  return link.try_send({frame, payload, note.bytes()});
}

bool fits(const Frame& frame, const Buffer& data) {
  return frame.dtype == data.dtype && frame.count == data.count &&
         frame.signature == signature_of(data);
}

}  // namespace

Exchange::Exchange(const Context& context)
    : roster_(context.roster), peers_(context.roster.everyone().size()) {
  for (const int rank : roster_.everyone()) peer(rank).link = &context.engine.link(rank);
}

void Exchange::end(Transfer transfer, std::exception_ptr error) {
  transfer.error = std::move(error);
  ended_.push_back(std::move(transfer));
  --open_;
}

void Exchange::post(std::shared_ptr<Task> task) {
  const Call& call = task->call;
  Transfer transfer{.task = std::move(task)};
  ++open_;
  if (call.operation == Operation::send) {
    Peer& to = peer(call.root);
    if (!to.unsent.empty() || !try_first_frame(to, transfer))
      to.unsent.push_back(std::move(transfer));
    return;
  }
  const auto arrival = std::ranges::find_if(
      arrivals_, [&](const Arrival& each) { return wants(call, each.source, each.frame.tag); });
  if (arrival == arrivals_.end()) {
    receives_.push_back(std::move(transfer));
    return;
  }
  match(std::move(transfer), arrival->source, {arrival->frame, arrival->payload, arrival->note},
        arrival->offer);
  write(peer(arrival->source));
  arrivals_.erase(arrival);
}

bool Exchange::try_send_at_once(const Call& send, const Site& runtime_site) {
  const Peer& to = peer(send.root);
  return to.unsent.empty() && is_eager(*to.link, send) &&
         try_announce(*to.link, send, runtime_site);
}

bool Exchange::try_receive_at_once(const Call& receive) {
  if (!idle() || !arrivals_.empty()) return false;
  Link& link = *peer(receive.root).link;
  std::optional<Parcel> parcel;
  spin_until([&] { return (parcel = link.peek()).has_value(); }, roster_.participant());
  if (!parcel) return false;
  const Frame& frame = parcel->frame;
  const Buffer& data = receive.output.whole();
  if (frame.kind != Frame::Kind::message || frame.tag != receive.tag || !fits(frame, data)) {
    return false;
  }
  kernels::copy_bytes(parcel->payload, data.data);
  link.pop();
  return true;
}

void Exchange::progress() {
  for (const int rank : roster_.everyone()) {
    read(rank);
    write(peer(rank));
  }
}

bool Exchange::try_first_frame(Peer& to, Transfer& transfer) {
  const Task& task = *transfer.task;
  if (!try_announce(*to.link, task.call, task.runtime_site())) return false;
  if (is_eager(*to.link, task.call)) {
    end(std::move(transfer));
  } else {
    to.offered.emplace(to.offers_sent++, std::move(transfer));
  }
  return true;
}

void Exchange::write(Peer& to) {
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
    auto& [offer, transfer] = *to.sending.begin();
    const ConstBuffer& data = transfer.task->call.input.whole();
    const std::size_t bytes =
        std::min(to.link->piece_bytes(data.bytes()), data.bytes() - transfer.moved);
    const Frame frame{.kind = Frame::Kind::data,
                      .payload_bytes = static_cast<std::uint32_t>(bytes),
                      .tag = offer};
    if (!to.link->try_send({frame, {data.data + transfer.moved, bytes}, {}})) return;
    ++pieces_moved_;
    transfer.moved += bytes;
    if (transfer.moved == data.bytes()) {
      to.unsettled.push_back(std::move(transfer));
      to.sending.erase(to.sending.begin());
    }
  }
}

/// Returns whether there may be more.
bool Exchange::read(int source) {
  Link& link = *peer(source).link;
  for (int turn = 0; turn < frames_per_turn; ++turn) {
    const std::optional<Parcel> parcel = link.peek();
    if (!parcel) return false;
    take(source, *parcel);
    link.pop();
  }
  roster_.own_seat().bell.ring();  // So that a waiter comes back for the rest.
  return true;
}

void Exchange::take(int source, const Parcel& parcel) {
  Peer& from = peer(source);
  const Frame& frame = parcel.frame;
  // The transfer that an accept or a piece refers to may have been given up meanwhile.
  if (frame.kind == Frame::Kind::accept) {
    from.sending.insert(from.offered.extract(frame.tag));
    return;
  }
  if (frame.kind == Frame::Kind::data) {
    const auto found = from.receiving.find(frame.tag);
    if (found == from.receiving.end()) return;
    Transfer& transfer = found->second;
    const Buffer& data = transfer.task->call.output.whole();
    kernels::copy_bytes(parcel.payload, data.data + transfer.moved);
    ++pieces_moved_;
    transfer.moved += parcel.payload.size();
    if (transfer.moved == data.bytes()) end(std::move(from.receiving.extract(found).mapped()));
    return;
  }
  const std::int64_t offer = frame.kind == Frame::Kind::offer ? from.offers_seen++ : 0;
  const auto receive = std::ranges::find_if(
      receives_, [&](const Transfer& each) { return wants(each.task->call, source, frame.tag); });
  if (receive == receives_.end()) {
    arrivals_.push_back({source,
                         frame,
                         offer,
                         {parcel.payload.begin(), parcel.payload.end()},
                         std::string(parcel.note)});
    return;
  }
  match(std::move(*receive), source, parcel, offer);
  receives_.erase(receive);
}

void Exchange::match(Transfer receive, int source, const Parcel& parcel, std::int64_t offer) {
  const Buffer& data = receive.task->call.output.whole();
  const Frame& frame = parcel.frame;
  receive.task->source = source;
  if (!fits(frame, data)) {
    const Failure failure = roster_.record(mismatch(*receive.task, source, parcel.note));
    end(std::move(receive), failure.error());
  } else if (frame.kind == Frame::Kind::message) {
    kernels::copy_bytes(parcel.payload, data.data);
    end(std::move(receive));
  } else {
    peer(source).accepts.push_back(offer);
    peer(source).receiving.emplace(offer, std::move(receive));
  }
}

Failure Exchange::mismatch(const Task& receive, int source, std::string_view note) const {
  const auto [call, site] = Note::call_and_site(note);
  const int rank = roster_.me().rank;
  return explain_message_mismatch(
      roster_.name(), {source, roster_.identity(source).job_rank, call, site},
      {rank, roster_.identity(rank).job_rank, describe(receive.call), receive.site().text});
}

template <class ErrorOf>
void Exchange::end_all(Peer& with, ErrorOf error_of) {
  const auto fail = [&](Transfer& transfer) {
    std::exception_ptr error = error_of(*transfer.task);
    end(std::move(transfer), std::move(error));
  };
  for (auto* listed : {&with.unsent, &with.unsettled}) {
    for (Transfer& transfer : std::exchange(*listed, {})) fail(transfer);
  }
  for (auto* numbered : {&with.offered, &with.sending, &with.receiving}) {
    for (auto& [offer, transfer] : std::exchange(*numbered, {})) fail(transfer);
  }
  with.accepts.clear();
}

void Exchange::give_up_on(const std::vector<Departure>& gone) {
  const int rank = roster_.me().rank;
  const auto loss = [&](const Task& task, const std::vector<Departure>& of) {
    const Waiting waiting{rank, roster_.identity(rank).job_rank, roster_.name(),
                          describe(task.call), task.site().text};
    return explain_loss(waiting, of).error();
  };
  for (const Departure& departure : gone) {
    while (read(departure.rank)) {
    }
    write(peer(departure.rank));
    end_all(peer(departure.rank), [&](const Task& task) { return loss(task, {departure}); });
  }
  const bool alone = !gone.empty() && std::ssize(gone) == roster_.me().size - 1;
  for (Transfer& receive : std::exchange(receives_, {})) {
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
  for (Transfer& receive : std::exchange(receives_, {})) end(std::move(receive), error);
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
  const auto is_it = [&](const Transfer& transfer) { return transfer.task.get() == &task; };
  if (task.call.operation == Operation::receive) return std::ranges::none_of(receives_, is_it);
  const Peer& to = peers_[static_cast<std::size_t>(task.call.root)];
  return std::ranges::none_of(to.unsent, is_it) &&
         std::ranges::none_of(to.offered, [&](const auto& entry) { return is_it(entry.second); });
}

}  // namespace instep::detail
