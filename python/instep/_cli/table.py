"""A table as the `instep` command prints it."""

from typing import NamedTuple


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n  ".join([self.title, *padded])
