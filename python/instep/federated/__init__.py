"""Federated learning: in rounds, asynchronous, and by gossip."""

from instep.federated._asynchronous.asynchronous import asynchronous
from instep.federated._asynchronous.runner import Update
from instep.federated._asynchronous.strategies import FedAsync, FedBuff, Latest
from instep.federated._average import average
from instep.federated._client import Client
from instep.federated._gossip import Gossip
from instep.federated._partition import partition
from instep.federated._rounds.privacy import Privacy
from instep.federated._rounds.robust import Krum, Median, TrimmedMean
from instep.federated._rounds.round import Round
from instep.federated._rounds.rounds import rounds
from instep.federated._rounds.scaffold import Scaffold
from instep.federated._strategies import Correction, FedAdam, FedAvg, FedAvgM, FedProx, Strategy

SCAFFOLD = Scaffold  # As its paper spells it.

__all__ = [
    "SCAFFOLD",
    "Client",
    "Correction",
    "FedAdam",
    "FedAsync",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedProx",
    "Gossip",
    "Krum",
    "Latest",
    "Median",
    "Privacy",
    "Round",
    "Scaffold",
    "Strategy",
    "TrimmedMean",
    "Update",
    "asynchronous",
    "average",
    "partition",
    "rounds",
]
