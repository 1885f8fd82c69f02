#include "diagnosis/failure.hpp"

namespace instep::detail {

Failure Failure::of(const Error& error) {
  Failure failure{.message = error.what(), .ranks = error.ranks()};
  if (dynamic_cast<const MismatchError*>(&error) != nullptr) failure.kind = Kind::mismatch;
  if (dynamic_cast<const PeerLostError*>(&error) != nullptr) failure.kind = Kind::peer_lost;
  if (dynamic_cast<const DeadlockError*>(&error) != nullptr) failure.kind = Kind::deadlock;
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) failure.kind = Kind::timeout;
  return failure;
}

std::exception_ptr Failure::error() const {
  switch (kind) {
    case Kind::mismatch:
      return std::make_exception_ptr(MismatchError(message, ranks));
    case Kind::peer_lost:
      return std::make_exception_ptr(PeerLostError(message, ranks));
    case Kind::deadlock:
      return std::make_exception_ptr(DeadlockError(message, ranks));
    case Kind::timeout:
      return std::make_exception_ptr(TimeoutError(message, ranks));
    default:
      return std::make_exception_ptr(Error(message, ranks));
  }
}

}  // namespace instep::detail
