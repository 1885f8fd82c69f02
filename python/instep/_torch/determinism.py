"""Has torch compute the same bits in every run, for the length of a block."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch


def prepare_cublas() -> None:
    """Older torch refuses cuBLAS without this, and reads it only once."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextlib.contextmanager
def deterministic(threads: int) -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarks, own_threads = torch._C._get_cudnn_benchmark(), torch.get_num_threads()
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    # The public call imports Inductor, which takes a second. It matters once a model is compiled.
    has_inductor = "torch._inductor.config" in sys.modules
    use = (
        torch.use_deterministic_algorithms
        if has_inductor
        else torch._C._set_deterministic_algorithms
    )
    use(True, warn_only=False)
    torch._C._set_cudnn_benchmark(False)
    torch._C._set_deterministic_fill_uninitialized_memory(fills and was_on)  # It only finds bugs.
    if threads != own_threads:
        torch.set_num_threads(threads)
    try:
        yield
    except RuntimeError as error:
        if "use_deterministic_algorithms" not in str(error):
            raise
        raise RuntimeError(
            f"{str(error).partition(', but')[0]}, so this step's bits could not be repeated. Use "
            "another operator, or pass deterministic=False to instep.Steps"
        ) from error
    finally:
        use(was_on, warn_only=only_warned)
        torch._C._set_cudnn_benchmark(benchmarks)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)
        if threads != own_threads:
            torch.set_num_threads(own_threads)
