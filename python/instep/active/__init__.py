"""Active learning: train, score the pool on all ranks, have the best samples labelled, repeat."""

from instep.active._journal import read_labels
from instep.active._labelling.csv_oracle import CsvOracle
from instep.active._labelling.label_studio import LabelStudioOracle
from instep.active._labelling.scan import Scan
from instep.active._loop import Loop

__all__ = ["CsvOracle", "LabelStudioOracle", "Loop", "Scan", "read_labels"]
