"""Federated learning between real sites, on Flower. It needs the extra `instep[flower]`."""

import importlib.util

if importlib.util.find_spec("flwr") is None:
    raise ImportError("instep.flower needs Flower: pip install 'instep[flower]'")

from instep.flower._site import client
from instep.flower._sites import Sites

__all__ = ["Sites", "client"]
