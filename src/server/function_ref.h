// A callback that a function can take without being a template.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

template <typename Signature>
class FunctionRef;

// As std::function_ref: the callable must outlast it.
template <typename Result, typename... Arguments>
class FunctionRef<Result(Arguments...)> {
public:
    template <typename Callable>
    FunctionRef(const Callable &callable)
        : callable_(&callable), call_([](const void *target, Arguments... arguments) -> Result {
              return (*static_cast<const Callable *>(target))(arguments...);
          }) {}

    Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }

private:
    const void *callable_;
    Result (*call_)(const void *, Arguments...);
};

} // namespace advisory_ingest
