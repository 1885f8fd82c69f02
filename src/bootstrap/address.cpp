#include "bootstrap/address.hpp"

#include "os/tcp_socket.hpp"

namespace instep::detail {

std::string choose_address(const Settings& settings, Extent extent,
                           const std::vector<std::string>& known_hosts) {
  if (!settings.address.empty()) {
    auto address = os::address_of_interface(settings.address);
    if (!address) address = os::address_of_name(settings.address);
    if (address) return *address;
    throw std::invalid_argument("INSTEP_ADDRESS (or GLOO_SOCKET_IFNAME) is \"" + settings.address +
                                "\", which is neither an interface nor an address");
  }
  if (extent != Extent::network) return "127.0.0.1";
  for (const std::string& host : known_hosts) {
    // On the store's own host, its name often stands for the loopback.
    const auto address = host.empty() ? std::nullopt : os::address_towards(host);
    if (address && !os::is_loopback(*address)) return *address;
  }
  if (const auto address = os::address_of_interface("")) return *address;
  throw Error("this host has no network address; set INSTEP_ADDRESS");
}

}  // namespace instep::detail
