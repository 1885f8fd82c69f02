#include "guard/notice_link.hpp"

namespace instep::detail {
namespace {

constexpr std::size_t shortest_notice = offsetof(Notice, sends);

/// Two hosts' clocks drift apart by less than one part in this many.
constexpr int clock_drift = 10'000;

}  // namespace

bool NoticeLink::try_send(std::string_view bytes) {
  return link_->try_send({.frame = {.payload_bytes = static_cast<std::uint32_t>(bytes.size())},
                          .payload = std::as_bytes(std::span(bytes)),
                          .note = {}});
}

void NoticeLink::send(const Notice& notice) {
  const std::string_view bytes(reinterpret_cast<const char*>(&notice), notice.bytes());
  if (is_local_) flush();
  if (is_local_ && unsent_.empty() && try_send(bytes)) return;
  if (unsent_.empty() || unsent_.back().size() + bytes.size() > link_->eager_bytes()) {
    unsent_.emplace_back();
  }
  unsent_.back() += bytes;
}

void NoticeLink::flush() {
  while (!unsent_.empty() && try_send(unsent_.front())) unsent_.pop_front();
}

void NoticeLink::receive(FunctionRef<void(const Notice&)> take) {
  for (; const auto packet = link_->peek(); link_->pop()) {
    std::string_view bytes(reinterpret_cast<const char*>(packet->payload.data()),
                           packet->payload.size());
    while (bytes.size() >= shortest_notice) {
      Notice notice;
      bytes.copy(reinterpret_cast<char*>(&notice), shortest_notice);
      notice.site_bytes = std::min<std::uint8_t>(notice.site_bytes, sizeof notice.site);
      bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&notice), notice.bytes()));
      if (!is_local_ && (notice.kind == Notice::Kind::call || notice.kind == Notice::Kind::tally)) {
        const Instant now = Instant::clock::now();
        const auto seems = now - notice.made;
        skew_ = skew_ ? std::min(seems, *skew_ + ((now - skew_measured_) / clock_drift)) : seems;
        skew_measured_ = now;
        notice.made += *skew_;
      }
      take(notice);
    }
  }
}

}  // namespace instep::detail
