"""Frees the buckets of a DDP wrapper that is bypassed. They are as large as the model."""

import weakref
from typing import Any

_PARTS = ("reducer", "logger")
_released: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _Dormant:
    """Stands for a part of the wrapper, and has it made anew when the wrapper is used after all."""

    def __init__(self, wrapper: Any, part: str) -> None:
        self._wrapper, self._part = weakref.ref(wrapper), part

    def __getattr__(self, name: str) -> Any:
        wrapper = self._wrapper()
        if name.startswith("__") or wrapper is None:
            raise AttributeError(name)
        if isinstance(wrapper.reducer, _Dormant):
            parameters, are_sparse = wrapper._build_params_for_reducer()
            names = wrapper._build_debug_param_to_name_mapping(parameters)
            wrapper._ddp_init_helper(parameters, are_sparse, names, False)
        return getattr(getattr(wrapper, self._part), name)


def release(wrapper: Any) -> None:
    """Only once, and only if nothing would be lost, such as a communication hook."""
    if wrapper in _released:
        return
    _released.add(wrapper)
    if getattr(wrapper, "logger", None) is None or wrapper.static_graph or wrapper.mixed_precision:
        return
    if not wrapper._get_ddp_logging_data().get("comm_hook") and not wrapper._has_rebuilt_buckets:
        vars(wrapper).update({part: _Dormant(wrapper, part) for part in _PARTS})
