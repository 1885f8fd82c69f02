"""Runs inside every `import torch`, so it stands outside the package, which it seldom needs."""

import importlib
import os
import warnings

_SWITCHES = (
    ("INSTEP_REPLACE_GLOO", "instep._job.backend", "replace_gloo", "Gloo stays"),
    ("INSTEP_GUARD", "instep._job.guarding", "enable", "nothing is guarded"),
)


def autoload() -> None:
    for variable, module, function, otherwise in _SWITCHES:
        if os.environ.get(variable, "").strip().lower() in ("", "0", "false", "no", "off"):
            continue
        try:
            getattr(importlib.import_module(module), function)()
        except Exception as error:  # Raising here would break torch itself.
            warnings.warn(f"{variable} is set, but {otherwise}: {error!r}", stacklevel=1)
