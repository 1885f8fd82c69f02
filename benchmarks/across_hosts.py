"""All-reduce between two network namespaces, on instep and on flat Gloo. Takes root.

    python benchmarks/across_hosts.py [--rate none]

A veth pair joins the two, limited to 1 Gbit/s unless the rate is "none". The bytes are those on the
link, both ways together. Without a limit, few cores are the bottleneck and no copy can overlap the
link, so take the median of three runs.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import instep
import linked_hosts
from instep._cli.bench import all_reduce, timing
from instep._cli.table import Table

SIZES = (1 << 20, 4 << 20, 25 << 20)


def wire_bytes(size: int, group: dist.ProcessGroup | None) -> int:
    tensor = torch.ones(size // 4)
    before = instep.once(linked_hosts.bytes_on_the_wire)
    dist.all_reduce(tensor, group=group)
    return instep.once(linked_hosts.bytes_on_the_wire) - before


def rank_main() -> None:
    instep.init()
    gloo = timing.gloo_group()
    rows = []
    for size in SIZES:
        row = timing.against_gloo(timing.size(size), all_reduce.compare(size, gloo, repeats=7))
        rows.append(row + [timing.size(wire_bytes(size, group)) for group in (None, gloo)])
    if instep.rank() == 0:
        header = [*timing.AGAINST_GLOO, "instep's bytes", "Gloo's bytes"]
        print(Table(f"2 hosts, {instep.world_size()} ranks", header, rows))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="1gbit", help='of the link, for tc; or "none"')
    rate = parser.parse_args().rate
    if not linked_hosts.is_possible():
        raise SystemExit("this needs iproute2, and the privilege to make network namespaces")
    for per_host in (2, 1):
        with linked_hosts.LinkedHosts() as hosts:
            limited = rate != "none" and hosts.limit_rate(rate)
            print(f"link: {rate if limited else 'not limited'}")
            ranks = hosts.start(Path(__file__), per_host, GLOO_SOCKET_IFNAME=linked_hosts.DEVICE)
            print("".join(rank.communicate(timeout=600)[0] for rank in ranks))
            if any(rank.returncode for rank in ranks):
                raise SystemExit("a rank failed")


if __name__ == "__main__":
    rank_main() if "RANK" in os.environ else main()
