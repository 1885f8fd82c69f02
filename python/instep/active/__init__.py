"""Active learning: train, score the pool on all ranks, have the best samples labelled, repeat."""

from instep.active._csv_oracle import CsvOracle
from instep.active._loop import Loop

__all__ = ["CsvOracle", "Loop"]
