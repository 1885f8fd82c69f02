"""Runs inside every `import torch`, so it stands outside the package, which it seldom needs."""

import os
import warnings


def autoload() -> None:
    if os.environ.get("INSTEP_REPLACE_GLOO", "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from instep._job.backend import replace_gloo

        replace_gloo()
    except Exception as error:  # Raising here would break torch itself.
        warnings.warn(f"INSTEP_REPLACE_GLOO is set, but Gloo stays: {error!r}", stacklevel=1)
