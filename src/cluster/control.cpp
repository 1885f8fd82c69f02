#include "cluster/control.hpp"

#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

/// In the reply, `amount` is the counter's earlier value.
struct Addition {
  std::uint64_t request = 0;
  std::uint32_t counter = 0;
  std::int64_t amount = 0;

  static auto fields(auto& self) { return std::tie(self.request, self.counter, self.amount); }
};

}  // namespace

Control::Control(GroupState& group_state, std::shared_ptr<Inbox> inbox,
                 std::vector<Contact> contacts, Seconds host_timeout, std::size_t piece_bytes)
    : group_state_(group_state),
      inbox_(std::move(inbox)),
      relay_(group_state, *inbox_, std::move(contacts), host_timeout) {
  for (const int rank : group_state.everyone()) {
    if (group_state.local_rank_of(rank) < 0) links_.try_emplace(rank, rank, relay_, piece_bytes);
  }
  group_state.set_remote(relay_);
  inbox_->channel().serve(inbox_->id(), *this);
  relay_.greet_neighbours();
}

Control::~Control() {
  relay_.say_goodbye("could not be set up");  // A whole group has said its own.
  inbox_->close();
  group_state_.process_state().set_lagging(ProcessState::Lag::control, false);
}

void Control::send_hop(int rank, Sequence sequence, std::string_view bytes) {
  relay_.send(rank, Topic::hop, bytes, wire::encode(sequence));
}

std::optional<std::string> Control::take_hop(int rank, Sequence sequence) {
  const std::scoped_lock lock(mutex_);
  std::deque<std::string>& waiting = hops_[{rank, sequence}];
  if (waiting.empty()) return std::nullopt;
  std::string bytes = std::move(waiting.front());
  waiting.pop_front();
  return bytes;
}

std::uint64_t Control::request_add(int owner, int counter, std::int64_t amount) {
  const std::scoped_lock lock(mutex_);
  relay_.send(owner, Topic::add,
              wire::encode(Addition{++requests_, static_cast<std::uint32_t>(counter), amount}));
  return requests_;
}

std::optional<std::int64_t> Control::take_sum(std::uint64_t request) {
  const std::scoped_lock lock(mutex_);
  const auto found = sums_.extract(request);
  return found ? std::optional(found.mapped()) : std::nullopt;
}

void Control::on_frame(const Heading& heading, std::string body) {
  try {
    handle(heading.from.rank, heading.topic, std::move(body));
  } catch (const std::exception& error) {
    abandon(group_state_,
            std::string("could not take what another rank has sent: ") + error.what());
  }
  group_state_.own_slot().bell.ring();
}

void Control::handle(int rank, Topic topic, std::string body) {
  if (topic == Topic::closed) return relay_.on_closed(rank);
  relay_.on_frame_from(rank);
  switch (topic) {
    case Topic::news:
      return relay_.on_news(rank, wire::decode<News>(body).value());
    case Topic::packet:
      return link(rank).on_packet(std::move(body));
    case Topic::credit:
      return link(rank).on_credit(wire::decode<std::uint64_t>(body).value());
    case Topic::hop: {
      const auto sequence = static_cast<Sequence>(body.at(body.size() - 1));
      body.pop_back();
      const std::scoped_lock lock(mutex_);
      return hops_[{rank, sequence}].push_back(std::move(body));
    }
    case Topic::add: {
      Addition addition = wire::decode<Addition>(body).value();
      // Relaxed: a counter hands out numbers, and guards no data.
      addition.amount = group_state_.own_slot()
                            .counters.at(addition.counter)
                            .fetch_add(addition.amount, std::memory_order_relaxed);
      return relay_.send(rank, Topic::added, wire::encode(addition));
    }
    case Topic::added: {
      const Addition addition = wire::decode<Addition>(body).value();
      const std::scoped_lock lock(mutex_);
      sums_[addition.request] = addition.amount;
      return;
    }
    default:
      throw std::invalid_argument("its topic is unknown");
  }
}

}  // namespace instep::detail
