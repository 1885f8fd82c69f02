"""Federated learning: in rounds, asynchronous, and by gossip."""

from instep.federated._asynchronous import FedAsync, FedBuff, Update, asynchronous
from instep.federated._average import average
from instep.federated._client import Client
from instep.federated._gossip import Gossip
from instep.federated._partition import partition
from instep.federated._rounds import Round, rounds
from instep.federated._strategies import (
    Correction,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedProx,
    Scaffold,
    Strategy,
)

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
    "Round",
    "Scaffold",
    "Strategy",
    "Update",
    "asynchronous",
    "average",
    "partition",
    "rounds",
]
