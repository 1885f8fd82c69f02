"""The example app on Flower's real SuperLink and SuperNodes. `make test-flower` runs this.

That gives it a network of its own. Each site gets another, whose firewall lets nothing in.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ROOT, command

pytestmark = pytest.mark.skipif(
    not os.environ.get("FLOWER_NETWORK"), reason="`make test-flower` runs it"
)

HUB, PORT = "10.77.9.1", 8000
FIREWALL = """table inet site { chain in {
    type filter hook input priority 0; policy drop; iif lo accept; ct state established accept;
}; }"""

# Appended to the example's apps. A turn or a round's end waits at its gate, if there is one.
GATES = """
import os, time

def pass_gate(name):
    folder = Path(os.environ["GATES"])
    with (folder / "passed").open("a") as log:
        print(name, file=log)
    while (folder / name).exists():
        time.sleep(0.1)

def gated(model, client):
    result = train(model, client)
    pass_gate(f"turn-{client.round}-{client.id}")
    return result

client_app = instep.flower.client(make_model, gated, evaluate)

def run(*arguments, plain=run):
    for line in plain(*arguments):
        with Path(os.environ["GATES"], "printed").open("a") as log:
            print(line, file=log)
        pass_gate(line.partition(":")[0].replace(" ", "-"))
        yield line
"""


class Machine:
    """A program with all its children, which is started again if it ends, as a service is."""

    def __init__(self, folder, words, network=None):
        folder.mkdir()
        self.folder, self.log, self.process = folder, folder / "log", None
        enter = ["nsenter", "-t", network, "-n"] if network else []
        own_processes = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._words = [str(word) for word in (*enter, *own_processes, *words)]
        self._start_at = 0

    def keep_running(self):
        if self.process and self.process.poll() is not None:
            self.kill(pause=15)  # The SuperLink refuses a node until it has missed its heartbeats.
        if not self.process and time.monotonic() > self._start_at:
            with self.log.open("a") as log:
                env = {**os.environ, "HOME": str(self.folder), "FLWR_HOME": str(self.folder)}
                self.process = subprocess.Popen(self._words, env=env, stdout=log, stderr=log)

    def kill(self, pause=0):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process, self._start_at = None, time.monotonic() + pause


class Federation:
    def __init__(self, folder):
        self.folder, self.networks, self.machines = folder, [], []

    def start(self):
        folder = self.folder
        command("ip", "address", "add", HUB, "dev", "lo")
        command(
            *[
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-nodes",
                "-subj",
                "/CN=hub",
                "-addext",
            ],
            f"subjectAltName=IP:{HUB},IP:127.0.0.1",
            *("-keyout", folder / "hub.key", "-out", certificate := folder / "hub.pem"),
        )
        link = [
            *("flower-superlink", "--host", "0.0.0.0", "--database", folder / "link.db"),
            *("--ssl-certfile", certificate, "--ssl-ca-certfile", certificate),
            *("--ssl-keyfile", folder / "hub.key", "--enable-supernode-auth"),
            "--disable-runtime-dependency-installation",
        ]
        self.machines.append(hub := Machine(folder / "hub", link))
        self.hub = hub
        (folder / "config.toml").write_text(
            f'[superlink]\ndefault = "hub"\n[superlink.hub]\naddress = "{HUB}:{PORT}"\n'
            f'root-certificates = "{certificate}"\n'
        )
        self.wait_until(lambda: is_open(HUB, PORT))
        self.sites = [self._add_site(site, certificate) for site in range(3)]
        self.machines += self.sites

    def _add_site(self, site, certificate):
        self.networks.append(holder := subprocess.Popen(["unshare", "--net", "sleep", "inf"]))
        own = Path("/proc/self/ns/net").readlink()
        self.wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
        outside = f"""ip link add name site{site} type veth peer name wan netns {holder.pid}
            ip address add 10.77.{site}.1/24 dev site{site}; ip link set site{site} up"""
        inside = f"""ip link set lo up; ip address add 10.77.{site}.2/24 dev wan; ip link set wan up
            ip route add default via 10.77.{site}.1; nft '{FIREWALL}'"""
        command("sh", "-ec", outside)
        command("nsenter", "-t", holder.pid, "-n", "sh", "-ec", inside)
        key = self.folder / f"site{site}.key"
        command("ssh-keygen", "-t", "ecdsa", "-b", 384, "-N", "", "-f", key)
        self.flwr("supernode", "register", f"{key}.pub", "hub")
        node = [
            *("flower-supernode", "--superlink", f"{HUB}:{PORT}", "--host", "0.0.0.0"),
            *("--root-certificates", certificate, "--auth-supernode-private-key", key),
            *("--node-config", f"partition-id={site}"),
        ]
        return Machine(self.folder / f"site{site}", node, holder.pid)

    def flwr(self, *words):
        return command("flwr", *words, env={"FLWR_HOME": str(self.folder)}).stdout

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_until(self, holds, limit=600):
        end = time.monotonic() + limit
        while not holds():
            for machine in self.machines:
                machine.keep_running()
            assert time.monotonic() < end, [each.log.read_text()[-3000:] for each in self.machines]
            time.sleep(0.2)

    def wait_at(self, *gates):
        self.wait_until(lambda: set(gates) <= set(self.lines("passed")))

    def close(self):
        for machine in self.machines:
            machine.kill()
        for holder in self.networks:
            holder.kill()
            holder.wait()


def is_open(*address):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(address) == 0


@pytest.fixture
def federation(tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "it needs a network of its own"
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.setenv("INSTEP_REPORT_AFTER", "20")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GATES", str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    made = Federation(tmp_path)
    try:
        made.start()
        yield made
    finally:
        made.close()


@pytest.mark.timeout(1800)
def test_a_run_with_kills_and_an_outage_ends_with_the_simulations_bits(federation, tmp_path):
    app = Path(shutil.copytree(ROOT / "examples/flower_app", tmp_path / "app"))
    with (app / "three_sites/apps.py").open("a") as apps:
        apps.write(GATES)
    for gate in ("turn-1-0", "turn-1-1", "round-1", "turn-3-2"):
        (tmp_path / gate).touch()
    start = "run", app, "hub", "--run-config", "rounds=4", "--format", "json"
    first_run = json.loads(federation.flwr(*start))["run-id"]

    federation.wait_at("turn-1-0", "turn-1-1")
    assert not is_open("10.77.0.2", 9094)  # Although its SuperNode listens there.
    federation.sites[0].kill(pause=45)  # In a turn.
    command("ip", "link", "set", "site1", "down")
    for gate in ("turn-1-0", "turn-1-1"):
        (tmp_path / gate).unlink()
    federation.wait_until(lambda: federation.lines("passed").count("turn-1-0") == 2)
    command("ip", "link", "set", "site1", "up")

    federation.wait_at("round-1")
    assert "s for site 1, wh" in federation.flwr("log", first_run, "hub", "--show")
    federation.sites[2].kill(pause=45)  # Between turns.
    (tmp_path / "round-1").unlink()

    federation.wait_at("turn-3-0", "turn-3-1", "turn-3-2")
    federation.hub.kill()  # With the coordinator, whose round has two turns that must not count.
    (tmp_path / "turn-3-2").unlink()
    federation.wait_until(lambda: not is_open(HUB, PORT))
    federation.wait_until(lambda: is_open(HUB, PORT))
    federation.flwr(*start)

    federation.wait_until(lambda: federation.lines("printed")[-1].startswith("model"))
    simulated = command(sys.executable, app / "three_sites/task.py", 4).stdout.splitlines()
    assert federation.lines("printed") == simulated
    assert sum("after 4 turns" in line for line in simulated) == 3
    assert federation.lines("passed").count("turn-3-0") > 1
