#include "call/settings.hpp"

#include <cstdlib>
#include <locale>
#include <sstream>
#include <stdexcept>

namespace instep::detail {
namespace {

double number_from(const char* name, double fallback, double least, const char* expected) {
  const auto text = variable(name);
  if (!text) return fallback;
  std::istringstream stream(*text);
  stream.imbue(std::locale::classic());
  double value = 0;
  std::string rest;
  if (!(stream >> value) || stream >> rest || value < least || value > 1e9) {
    throw std::invalid_argument(std::string(name) + " is \"" + *text + "\"; it must be " +
                                expected);
  }
  return value;
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read here.
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Settings Settings::from_environment() {
  Settings settings;
  const auto read_seconds = [](const char* name, Seconds& value, double least, const char* text) {
    value = Seconds(number_from(name, value.count(), least, text));
  };
  settings.host = variable("INSTEP_HOST").value_or("");
  const std::string interfaces = variable("GLOO_SOCKET_IFNAME").value_or("");
  settings.address =
      variable("INSTEP_ADDRESS").value_or(interfaces.substr(0, interfaces.find(',')));
  settings.restartable = variable("TORCHELASTIC_RUN_ID").has_value();
  settings.kernels = variable("INSTEP_KERNELS").value_or("");
  settings.chunk_bytes = static_cast<std::size_t>(
      number_from("INSTEP_CHUNK_BYTES", 0, 64, "a number of bytes from 64 to 10^9"));
  read_seconds("INSTEP_REPORT_AFTER", settings.report_after, 0.1, "seconds, from 0.1 to 10^9");
  read_seconds("INSTEP_DEADLOCK_GRACE", settings.deadlock_grace, 0, "seconds, from 0 to 10^9");
  read_seconds("INSTEP_HOST_TIMEOUT", settings.host_timeout, 3, "seconds, from 3 to 10^9");
  read_seconds("INSTEP_ABORT_GRACE", settings.abort_grace, 0, "seconds, from 0 to 10^9");
  return settings;
}

}  // namespace instep::detail
