#pragma once

#include <type_traits>
#include <utility>

namespace instep::detail {

template <class Signature>
class FunctionRef;

/// A borrowed callable, for parameters on paths where std::function's allocation would show.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)
      : callable_(&callable), invoke_([](const void* erased, Arguments&&... arguments) -> Result {
          return (*static_cast<const Callable*>(erased))(std::forward<Arguments>(arguments)...);
        }) {}

  // NOLINTNEXTLINE(performance-unnecessary-value-param): forwarding moves a value.
  Result operator()(Arguments... arguments) const {
    return invoke_(callable_, std::forward<Arguments>(arguments)...);
  }

 private:
  const void* callable_;
  Result (*invoke_)(const void*, Arguments&&...);
};

}  // namespace instep::detail
