"""Filters the lock file: a package that the environment borrows keeps the version that it has."""

import importlib.metadata
import re
import sys
import sysconfig
from pathlib import Path


def name_in(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", requirement.partition("==")[0]).lower()


pointer = Path(sysconfig.get_path("purelib"), "borrowed.pth")
packages = importlib.metadata.distributions(path=pointer.read_text().strip().splitlines())
borrowed = {name_in(package.name) for package in packages}
sys.stdout.writelines(pin for pin in sys.stdin if name_in(pin) not in borrowed)
