"""The guard's sockets and packets on the busiest rank, with one rank on each pretend host.

    python benchmarks/guard_growth.py [HOSTS ...]

Calls go to a stand-in device whose backend does nothing, so all TCP traffic but the store's is the
guard's. Each result is read, so that no two calls share a packet. The kernel does the counting.
"""

import contextlib
import os
import socket
import struct
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
import harness
import standin

CALLS = 100
DATA_SEGMENTS_OUT = 156  # Its offset in the kernel's tcp_info.


def packets_by_socket() -> list[int]:
    counts, store = [], int(os.environ["MASTER_PORT"])
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if not str(entry.readlink()).startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(entry.name))) as own:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, DATA_SEGMENTS_OUT + 4)
                if own.getpeername()[1] != store:
                    counts.append(struct.unpack_from("I", info, DATA_SEGMENTS_OUT)[0])
    return counts


def count() -> tuple[int, float]:
    standin.do_nothing()
    value = torch.zeros(1).to(standin.NAME)

    def calls(number: int) -> list[int]:
        for _ in range(number):
            dist.all_reduce(value)
            value.item()
        return packets_by_socket()

    before, after = calls(5), calls(CALLS)
    return len(after), (sum(after) - sum(before)) / CALLS


def main() -> None:
    for hosts in map(int, sys.argv[1:] or (4, 8, 16, 32)):
        options = {"backend": standin.NAME, "hosts": hosts, "env": harness.GUARD, "limit": 300}
        sockets, packets = map(max, zip(*harness.run(count, hosts, **options), strict=True))
        print(f"{hosts} hosts: {sockets} sockets, {packets:.1f} packets a call", flush=True)


if __name__ == "__main__":
    main()
