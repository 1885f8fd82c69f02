#include "cluster/channel.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <system_error>

#include "call/tuning.hpp"
#include "diagnosis/patience.hpp"
#include "monitor/per_process.hpp"
#include "monitor/process_state.hpp"
#include "monitor/wait.hpp"
#include "os/process.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

constexpr std::chrono::milliseconds between_checks{100};
constexpr std::chrono::seconds rest_without_descriptors{5};
constexpr std::size_t longest_frame = 256 * tuning::MiB;
constexpr std::size_t spare_callers = 64;

}  // namespace

std::shared_ptr<Channel> Channel::of(std::uint64_t process, Seconds host_timeout) {
  return one_for_process<Channel>(process, host_timeout);
}

Channel::Channel(Seconds host_timeout)
    : host_timeout_(host_timeout),
      process_id_(os::random_number() | 1U),
      token_(wire::encode(os::random_number()) + wire::encode(os::random_number())),
      wakeup_(os::Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an eventfd")),
      thread_([this] { run(); }) {}

Channel::~Channel() { stop(); }

void Channel::stop() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  stop_by_ =
      Instant::clock::now() + (inboxes_.empty() ? patience::at_leaving : Instant::duration());
  lock.unlock();
  wake();
  thread_.join();
  lock.lock();
  dialled_.clear();
  lines_.clear();
  ports_.clear();
}

void Channel::wake() { ::eventfd_write(wakeup_.get(), 1); }

Endpoint Channel::listen_on(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  if (!ports_.contains(address)) ports_.emplace(address, os::listen_on(address));
  wake();
  return {address, os::port_of(ports_.at(address)), process_id_, token_};
}

void Channel::open(std::uint64_t inbox, std::size_t callers) {
  const std::scoped_lock lock(mutex_);
  inboxes_.emplace(inbox, Inbox{callers});
}

void Channel::serve(std::uint64_t inbox, Listener& listener) {
  const std::scoped_lock lock(delivering_, mutex_);
  inboxes_.at(inbox).listener = &listener;
  wake();
}

void Channel::close(std::uint64_t inbox) {
  const std::scoped_lock lock(delivering_, mutex_);
  inboxes_.erase(inbox);
  alarms_.erase(inbox);
  for (Line& line : lines_) drop_user(line, inbox);
  wake();
}

void Channel::send(const Endpoint& endpoint, const Heading& heading, std::string_view body,
                   std::string_view tail) {
  const std::scoped_lock lock(mutex_);
  if (stop_by_ || losses_.contains(endpoint.process_id)) return;
  const bool is_new = !dialled_.contains(endpoint.process_id);
  if (is_new) {
    Line& line = lines_.emplace_back(Connection(endpoint, host_timeout_), endpoint.process_id);
    line.connection.send({.topic = Topic::hello, .from = {process_id_}}, endpoint.token);
    dialled_[endpoint.process_id] = &line;
  }
  Line& line = *dialled_.at(endpoint.process_id);
  line.users.insert(heading.from.inbox);
  line.connection.send(heading, body, tail);
  ++frames_sent_[heading.topic];
  if (is_new || line.connection.unsent_bytes() > 0) wake();
}

void Channel::release(std::uint64_t inbox, std::uint64_t process_id) {
  const std::scoped_lock lock(mutex_);
  if (dialled_.contains(process_id)) drop_user(*dialled_.at(process_id), inbox);
}

void Channel::drop_user(Line& line, std::uint64_t inbox) {
  if (line.users.erase(inbox) == 0 || !line.users.empty()) return;
  line.connection.send({.topic = Topic::end}, {});
  line.is_ending = true;
  dialled_.erase(line.process_id);
}

void Channel::set_alarm(std::uint64_t inbox, Instant time) {
  const std::scoped_lock lock(mutex_);
  Instant& alarm = alarms_.try_emplace(inbox, Instant::max()).first->second;
  if (time < std::exchange(alarm, std::min(alarm, time))) wake();
}

std::size_t Channel::unsent_bytes(std::uint64_t process_id) {
  const std::scoped_lock lock(mutex_);
  return dialled_.contains(process_id) ? dialled_.at(process_id)->connection.unsent_bytes() : 0;
}

bool Channel::is_delivered(std::uint64_t inbox) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(lines_, [&](const Line& line) {
    return !line.users.contains(inbox) || line.connection.is_delivered();
  });
}

bool Channel::is_lagging() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(dialled_,
                             [](const auto& each) { return each.second->connection.is_lagging(); });
}

Channel::Traffic Channel::traffic() {
  const std::scoped_lock lock(mutex_);
  return {frames_sent_, lines_.size()};
}

void Channel::run() {
  ProcessState::mark_own_thread();
  while (!is_finished()) {
    for (Line* line : poll()) read(*line);
    review();
    deliver();
  }
}

bool Channel::is_finished() {
  const std::scoped_lock lock(mutex_);
  return stop_by_ &&
         (Instant::clock::now() >= *stop_by_ || std::ranges::none_of(lines_, &Line::is_ending));
}

std::vector<Channel::Line*> Channel::poll() {
  std::vector<pollfd> requests;
  std::vector<Line*> lines;
  std::vector<const os::Fd*> ports;
  Instant until = next_check_;
  std::unique_lock lock(mutex_);
  for (Line& line : lines_) {
    const Connection& connection = line.connection;
    const auto events = static_cast<short>(POLLIN | (connection.unsent_bytes() > 0 ? POLLOUT : 0));
    requests.push_back({.fd = connection.socket().get(), .events = events, .revents = 0});
    lines.push_back(&line);
    if (line.is_ending && stop_by_) until = Instant::clock::now() + std::chrono::milliseconds(1);
  }
  for (const auto& [address, port] : ports_) {
    if (Instant::clock::now() < ports_rest_until_) break;
    requests.push_back({.fd = port.get(), .events = POLLIN, .revents = 0});
    ports.push_back(&port);
  }
  for (const auto& [inbox, time] : alarms_) until = std::min(until, time);
  for (const auto& [process_id, loss] : losses_) until = std::min(until, loss.at);
  lock.unlock();

  requests.push_back({.fd = wakeup_.get(), .events = POLLIN, .revents = 0});
  const auto time = std::chrono::ceil<std::chrono::milliseconds>(until - Instant::clock::now());
  ::poll(requests.data(), requests.size(), static_cast<int>(std::max<long>(time.count(), 0)));
  if (eventfd_t count = 0; requests.back().revents != 0) ::eventfd_read(wakeup_.get(), &count);

  lock.lock();
  std::vector<Line*> with_news;
  for (std::size_t at = 0; at < lines.size(); ++at) {
    if (requests[at].revents != 0) lines[at]->connection.advance();
    if ((requests[at].revents & ~POLLOUT) != 0 && lines[at]->connection.is_open()) {
      with_news.push_back(lines[at]);
    }
  }
  for (std::size_t at = 0; at < ports.size(); ++at) {
    if (requests[lines.size() + at].revents != 0) accept(*ports[at]);
  }
  return with_news;
}

/// One a turn, so that a real caller is read long before strays could push it out.
void Channel::accept(const os::Fd& port) {
  try {
    if (os::Fd socket = os::accept_from(port)) {
      lines_.emplace_back(Connection(std::move(socket), host_timeout_));
    }
  } catch (const std::system_error& error) {
    warn(error.what());
    ports_rest_until_ = Instant::clock::now() + rest_without_descriptors;
  }
  std::size_t most = spare_callers;
  for (const auto& [id, inbox] : inboxes_) most = std::max(most, spare_callers + inbox.callers);
  if (std::cmp_greater(std::ranges::count(lines_, 0, &Line::process_id), most)) {
    std::ranges::find(lines_, 0, &Line::process_id)->is_over = true;
  }
}

void Channel::read(Line& line) {
  const auto take = [&](const Heading& heading, std::string_view body) {
    if (line.process_id == 0) {
      if (heading.topic == Topic::hello && body == token_) line.process_id = heading.from.inbox;
      return line.process_id != 0;
    }
    line.is_over = heading.topic == Topic::end;
    if (!line.is_over) arrivals_.push_back({heading, std::string(body), &line});
    return !line.is_over;
  };
  const auto longest = [&] { return line.process_id == 0 ? token_.size() : longest_frame; };
  if (line.connection.read(longest, take)) return;
  const std::scoped_lock lock(mutex_);
  if (!line.is_over) line.connection.note_end();
}

/// Notes the losses, and removes the lines that are over.
void Channel::review() {
  const std::scoped_lock lock(mutex_);
  const Instant now = Instant::clock::now();
  const bool is_due = now >= next_check_;
  if (is_due) next_check_ = now + between_checks;
  for (Line& line : lines_) {
    if (is_due) line.connection.check();
    const auto& loss = line.connection.loss();
    if (loss && !line.is_over && !line.is_ending && line.process_id != 0) {
      losses_.try_emplace(line.process_id, Loss{*loss, now + patience::for_last_frames});
    }
    line.is_over = line.is_over || loss || (line.is_ending && line.connection.is_delivered());
  }
  lines_.remove_if([&](const Line& line) {
    const auto loss = losses_.find(line.process_id);
    if (!line.is_over && (loss == losses_.end() || now < loss->second.at)) return false;
    if (!line.users.empty()) dialled_.erase(line.process_id);
    for (Arrival& arrival : arrivals_) {
      if (arrival.line == &line) arrival.line = nullptr;
    }
    return true;
  });
  reviewed_ = now;
}

void Channel::deliver() {
  const std::scoped_lock delivering(delivering_);
  std::unique_lock lock(mutex_);
  const auto call = [&](std::uint64_t inbox, const auto& action) {
    const auto found = inboxes_.find(inbox);
    Listener* const listener = found == inboxes_.end() ? nullptr : found->second.listener;
    if (listener == nullptr) return false;
    lock.unlock();
    action(*listener);
    lock.lock();
    return true;
  };
  for (Arrival& arrival : std::exchange(arrivals_, {})) {
    const Heading& heading = arrival.heading;
    if (call(heading.to.inbox,
             [&](Listener& to) { to.on_frame(heading, std::move(arrival.body)); })) {
      continue;
    }
    if (inboxes_.contains(heading.to.inbox)) {
      arrivals_.push_back(std::move(arrival));
    } else if (arrival.line != nullptr && heading.topic != Topic::closed) {
      arrival.line->connection.send({Topic::closed, heading.to, heading.from}, {});
    }
  }
  for (auto loss = losses_.begin(); loss != losses_.end();) {
    if (reviewed_ < loss->second.at) {
      ++loss;
      continue;
    }
    const auto gone = losses_.extract(loss++);
    for (const auto& [inbox, ignored] : std::map(inboxes_)) {
      call(inbox, [&](Listener& to) { to.on_loss(gone.key(), gone.mapped().how); });
    }
  }
  for (const auto& [inbox, time] : std::map(alarms_)) {
    if (time > reviewed_) continue;
    alarms_.erase(inbox);
    call(inbox, [&](Listener& to) { to.on_alarm(reviewed_); });
  }
}

}  // namespace instep::detail
