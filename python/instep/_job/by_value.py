"""Pickles functions and classes that the receiving process cannot import, such as a notebook's."""

import importlib
import io
import marshal
import sys
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # From 3.1.3 cloudpickle drops the file name, which errors and tracebacks should show.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It also refuses subclasses of module, such as torch.ops and torch.backends.cudnn.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            for imported, module in list(sys.modules.items()):
                if module is value:
                    return importlib.import_module, (imported,)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """For a process that runs the same Python."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
