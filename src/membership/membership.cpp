#include "membership/membership.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <stdexcept>

#include "call/wire.hpp"

namespace instep::detail {
namespace {

struct Request {
  std::string id;
  std::int64_t loop = 0;

  static auto fields(auto& self) { return std::tie(self.id, self.loop); }
};

using CheckIns = std::map<std::string, CheckIn>;

std::string numbered(const std::string& kind, std::int64_t number) {
  return kind + "." + std::to_string(number);
}

template <class Record>
std::optional<Record> read_key(KeyStore& store, const std::string& key) {
  const std::optional<std::string> bytes = store.get(key);
  if (!bytes) return std::nullopt;
  auto record = wire::decode<Record>(*bytes);
  if (!record) throw std::invalid_argument("the job's file " + key + " is damaged");
  return record;
}

std::string launcher_of(const std::string& id) { return id.substr(0, id.rfind('-')); }

bool accuses_host_of(const CheckIn& accuser, const std::string& id) {
  return std::ranges::any_of(accuser.accused,
                             [&](auto& each) { return launcher_of(each) == launcher_of(id); });
}

/// A death says nothing about a link, and explains why a living member seemed lost.
void drop_explained_charges(Membership& membership, const View& view, CheckIns& present) {
  const auto is_gone = [&](const std::string& id) { return membership.how_gone(id).has_value(); };
  if (std::ranges::none_of(view.members, is_gone)) return;
  const auto is_explained = [&](auto& id) { return present.contains(id) || is_gone(id); };
  for (auto& entry : present) std::erase_if(entry.second.accused, is_explained);
}

/// Across a broken link each side accuses the other, so the proposer's word counts first.
std::set<std::string> accused_among(const CheckIns& present, const std::string& proposer) {
  const CheckIn& own = present.at(proposer);
  std::set<std::string> accused(own.accused.begin(), own.accused.end());
  for (const auto& [id, theirs] : present) {
    if (accused.contains(id)) continue;
    const bool is_cut_off = launcher_of(id) != launcher_of(proposer) && accuses_host_of(own, id) &&
                            accuses_host_of(theirs, proposer);
    if (is_cut_off || std::ranges::count(theirs.accused, proposer) != 0) {
      accused.insert(id);
    } else {
      accused.insert(theirs.accused.begin(), theirs.accused.end());
    }
  }
  return accused;
}

}  // namespace

std::optional<View> Membership::view(std::int64_t number) {
  return read_key<View>(*store_, numbered("view", number));
}

std::optional<View> Membership::latest() {
  while (auto next = view(latest_ ? latest_->number + 1 : 0)) latest_ = std::move(next);
  return latest_;
}

void Membership::note_gone(const std::string& id, const std::string& how) {
  store_->create("gone." + id, how);
}

std::optional<std::string> Membership::how_gone(const std::string& id) {
  return store_->get("gone." + id);
}

bool Membership::has_ended(const View& view) {
  return std::ranges::all_of(view.members, [&](auto& id) { return how_gone(id).has_value(); });
}

void Membership::request(std::int64_t loop) {
  std::int64_t number = latest().value_or(View()).next_request;
  while (!store_->create(numbered("request", number), wire::encode(Request{id_, loop}))) ++number;
}

MemberIds Membership::candidates(const View& view, std::int64_t loop) {
  std::int64_t next = view.next_request;
  MemberIds ids = candidates(next, loop);
  std::erase_if(ids, [&](auto& id) { return std::ranges::count(view.members, id) != 0; });
  return ids;
}

MemberIds Membership::candidates(std::int64_t& next, std::int64_t loop) {
  std::set<std::string> ids;  // Sorted, so that a host's ranks are neighbours.
  for (; auto request = read_key<Request>(*store_, numbered("request", next)); ++next) {
    if (request->loop == loop && !how_gone(request->id)) ids.insert(request->id);
  }
  return {ids.begin(), ids.end()};
}

void Membership::start(std::size_t least) {
  const std::optional<View> last = latest();
  if (last && !has_ended(*last)) return;
  View next{.number = last ? last->number + 1 : 0, .next_request = last ? last->next_request : 0};
  next.generation = next.number;
  next.members = candidates(next.next_request, from_the_top);
  if (next.members.size() < std::max<std::size_t>(least, 1)) return;
  store_->create(numbered("view", next.number), wire::encode(next));
}

std::string Membership::check_in_key(const View& view, const std::string& id) {
  return numbered("after", view.number) + "." + id;
}

void Membership::check_in(const View& view, const CheckIn& own) {
  store_->create(check_in_key(view, id_), wire::encode(own));
}

std::optional<View> Membership::decide(const View& view, bool is_overdue) {
  if (auto decided = this->view(view.number + 1)) return decided;
  CheckIns present;
  for (const std::string& id : view.members) {
    if (auto theirs = read_key<CheckIn>(*store_, check_in_key(view, id))) present[id] = *theirs;
  }
  drop_explained_charges(*this, view, present);
  if (!present.contains(id_) || present[id_].progress == no_progress) return std::nullopt;
  const std::set<std::string> accused = accused_among(present, id_);
  if (accused.contains(id_) && !is_overdue) return std::nullopt;  // It was late itself.
  std::set<std::string> lost_hosts;
  for (const std::string& id : accused) {
    if (is_overdue && !how_gone(id)) lost_hosts.insert(launcher_of(id));
  }
  View next{.number = view.number + 1,
            .generation = view.generation,
            .least_progress = std::numeric_limits<CallProgress>::max(),
            .next_request = view.next_request};
  std::int64_t loop = present[id_].admits_to;
  for (const std::string& id : view.members) {
    if (id != id_ && (accused.contains(id) || how_gone(id))) continue;
    const auto theirs = present.find(id);
    if (theirs == present.end() && !lost_hosts.contains(launcher_of(id))) return std::nullopt;
    if (theirs == present.end() || theirs->second.progress == no_progress) continue;
    next.members.push_back(id);
    next.least_progress = std::min(next.least_progress, theirs->second.progress);
    if (theirs->second.admits_to != loop) loop = from_the_top;
  }
  for (std::string& id : loop == from_the_top ? MemberIds() : candidates(next.next_request, loop)) {
    if (std::ranges::count(view.members, id) != 0) continue;
    next.members.push_back(std::move(id));
    ++next.newcomers;
  }
  store_->create(numbered("view", next.number), wire::encode(next));
  return this->view(next.number);
}

}  // namespace instep::detail
