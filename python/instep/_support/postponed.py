"""An exception that waits until the ranks can share it."""


class Postponed:
    def __init__(self) -> None:
        self.error: Exception | None = None

    def __bool__(self) -> bool:
        return self.error is not None

    def raise_if_any(self) -> None:
        """Then forgets it. Were it within reach of its own traceback, the activations of a pass
        that ran out of memory would stay until the next garbage collection."""
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None
