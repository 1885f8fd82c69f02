"""The pause that a death costs under torchft, for lost_ranks.py.

    pip install torchft "opentelemetry-sdk==1.39.*"    # torchft 0.2 fails to import the newest.

Its lighthouse is tuned to give up on a replica after 0.2 s, in place of 5. The dead replica's
samples are lost, so the others have no more to do than before.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from torchft.coordination import LighthouseServer

from instep._job.stores import serve_on_loopback
from lost_ranks import MICRO_BATCHES, PAUSE, network

REPLICAS, KILLED_AT = 3, 29


def train(folder: Path, replica: int, lighthouse: str) -> None:
    store, model = serve_on_loopback(), network()
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(replica),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=50),
    )
    optimizer = torchft.Optimizer(manager, torch.optim.Adam(model.parameters()))
    wrapped, share = torchft.DistributedDataParallel(manager, model), MICRO_BATCHES // REPLICAS
    has_met_all = False
    while True:
        step, batch = manager.current_step(), torch.randn(2 * share, 16)
        optimizer.zero_grad()
        if replica == 0 and step >= KILLED_AT and has_met_all:
            (folder / "kill").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(PAUSE * share)
        (wrapped(batch) - batch).square().mean().backward()
        optimizer.step()
        has_met_all = manager.num_participants() == REPLICAS
        has_committed = manager.current_step() > step
        if replica == 1 and has_committed and not has_met_all and (folder / "kill").exists():
            print(time.time() - float((folder / "kill").read_text()), flush=True)


def pause() -> float:
    lighthouse = LighthouseServer(
        "127.0.0.1:0", 2, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=200
    )
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    with tempfile.TemporaryDirectory() as folder:
        replicas = [
            subprocess.Popen(
                [sys.executable, __file__, folder, str(replica), address],
                env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            for replica in range(REPLICAS)
        ]
        try:
            assert replicas[1].stdout is not None
            return float(next(line for line in replicas[1].stdout if "Gloo" not in line))
        finally:
            for each in replicas:
                each.kill()
                each.communicate()
            lighthouse.shutdown()


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
