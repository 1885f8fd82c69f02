"""Two network namespaces joined by a veth pair: two hosts on one machine. Takes root."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_ADDRESSES = ("10.213.0.1", "10.213.0.2")
DEVICE = "link0"


def _run(*words: str) -> str:
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def is_possible() -> bool:
    return all(map(shutil.which, ("ip", "unshare"))) and (
        subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0
    )


def bytes_on_the_wire() -> int:
    """In both directions so far, as seen from inside either host."""
    counts = json.loads(_run("ip", "-json", "-stats", "link", "show", DEVICE))[0]["stats64"]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


class LinkedHosts(contextlib.ExitStack):
    def __enter__(self) -> "LinkedHosts":
        self.names = [f"instep-{os.getpid()}-{host}" for host in range(2)]
        with contextlib.ExitStack() as undo:
            for name in self.names:
                _run("ip", "netns", "add", name)
                undo.callback(_run, "ip", "netns", "delete", name)
            peer = "peer", "name", DEVICE, "netns", self.names[1]
            _run("ip", "-n", self.names[0], "link", "add", DEVICE, "type", "veth", *peer)
            for name, address in zip(self.names, _ADDRESSES, strict=True):
                _run("ip", "-n", name, "address", "add", f"{address}/30", "dev", DEVICE)
                for device in ("lo", DEVICE):
                    _run("ip", "-n", name, "link", "set", device, "up")
            self.push(undo.pop_all())
        return self

    def limit_rate(self, rate: str) -> bool:
        """Such as "1gbit", each way. False if the kernel cannot."""
        bucket = "tbf", "rate", rate, "burst", "128kb", "latency", "50ms"
        try:
            for name in self.names:
                _run("tc", "-n", name, "qdisc", "replace", "dev", DEVICE, "root", *bucket)
        except (subprocess.CalledProcessError, FileNotFoundError):
            return False
        return True

    def cut(self) -> None:
        _run("ip", "-n", self.names[1], "link", "set", DEVICE, "down")

    def mend(self) -> None:
        _run("ip", "-n", self.names[1], "link", "set", DEVICE, "up")

    def start(self, script: Path, per_host: int, **settings: str) -> list[subprocess.Popen[str]]:
        """Runs the script as each rank. Any that is left is killed with the hosts."""
        job = {
            "WORLD_SIZE": str(2 * per_host),
            "MASTER_ADDR": _ADDRESSES[0],
            "MASTER_PORT": "29500",
        }
        environment = {**os.environ, **job, "OMP_NUM_THREADS": "1", **settings}
        return [
            self.enter_context(
                _rank(self.names[rank // per_host], script, {**environment, "RANK": str(rank)})
            )
            for rank in range(2 * per_host)
        ]


@contextlib.contextmanager
def _rank(host: str, script: Path, environment: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    command = ["ip", "netns", "exec", host, sys.executable, str(script)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
