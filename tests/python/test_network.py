"""Two hosts with a real link between them."""

import time

import pytest

import linked_hosts

pytestmark = [
    pytest.mark.skipif(not linked_hosts.is_possible(), reason="needs to make namespaces"),
    pytest.mark.timeout(120),
]

ENDLESS = """
import instep, torch, torch.distributed as dist
instep.init()
assert instep.once(instep.rank, per="host") == instep.rank() // 2 * 2
dist.all_reduce(data := torch.ones(1 << 20))
print(data.unique().tolist(), flush=True)
try:
    while True:
        dist.all_reduce(data := torch.ones(1 << 24))
        assert data.eq(4).all()
except instep.PeerLostError as error:
    print(error.ranks, error)
"""


@pytest.mark.slow
def test_a_link_cut_in_a_transfer_makes_all_ranks_raise_and_exit(tmp_path):
    (script := tmp_path / "endless.py").write_text(ENDLESS)
    with linked_hosts.LinkedHosts() as hosts:
        hosts.limit_rate("200mbit")  # So that the cut finds data under way.
        ranks = hosts.start(script, 2, INSTEP_HOST_TIMEOUT="4")
        for rank in ranks:  # The Gloo of torch 2.9 prints lines of its own.
            assert next(line for line in rank.stdout if "Gloo" not in line) == "[4.0]\n"
        time.sleep(0.5)
        hosts.cut()
        for number, rank in enumerate(ranks):
            assert rank.wait(30) == 0
            shown = rank.stdout.read()
            assert "down or cut off" in shown
            assert shown.startswith(("[2", "[3") if number < 2 else ("[0", "[1"))


THROUGH_AN_OUTAGE = """
import sys, pathlib, instep, torch, torch.distributed as dist
instep.init()
def ping_pong(data):
    for sends in [instep.rank() < 2, instep.rank() >= 2] * 100:
        (dist.send if sends else dist.recv)(data, instep.rank() ^ 2)
print("joined", flush=True)
while not instep.once(pathlib.Path(sys.argv[0]).with_name("mended").exists):
    {call}
    assert data.eq(4).all()
print("done")
"""


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(data := torch.ones(1))",
        "dist.all_reduce(data := torch.ones(1 << 20))",
        "dist.all_reduce(data := torch.ones(1 << 15), group=dist.new_group())",
        "ping_pong(data := torch.full([1], 4.0))",
    ],
    ids=["small", "large", "joining", "messages"],
)
@pytest.mark.slow
def test_an_outage_shorter_than_the_host_timeout_is_no_error(tmp_path, call):
    (script := tmp_path / "job.py").write_text(THROUGH_AN_OUTAGE.format(call=call))
    with linked_hosts.LinkedHosts() as hosts:
        ranks = hosts.start(script, 2, INSTEP_HOST_TIMEOUT="6")
        for rank in ranks:
            assert next(line for line in rank.stdout if "Gloo" not in line) == "joined\n"
        time.sleep(0.3)
        hosts.cut()
        time.sleep(3.5)  # The kernel's next repeat then comes only after the timeout.
        hosts.mend()
        (tmp_path / "mended").touch()
        for rank in ranks:
            assert rank.wait(40) == 0
            assert rank.stdout.read().endswith("done\n")


OUTAGE_BEFORE_THE_FIRST_PROBE = """
import subprocess, time, instep, torch, torch.distributed as dist
instep.init()
dist.barrier()
if instep.rank() == 3:
    time.sleep(0.03)  # The others have found each other, and will soon ask whether they still live.
    for state in ("down", "up"):
        subprocess.run(["ip", "link", "set", "{device}", state], check=True)
        time.sleep(1.5)
dist.all_reduce(data := torch.ones(1), group=dist.new_group())
print(data.item())
"""


@pytest.mark.slow
def test_an_address_without_a_route_is_no_dead_rank_while_a_group_forms(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(OUTAGE_BEFORE_THE_FIRST_PROBE.format(device=linked_hosts.DEVICE))
    with linked_hosts.LinkedHosts() as hosts:
        for rank in hosts.start(script, 2, INSTEP_HOST_TIMEOUT="10"):
            assert rank.wait(60) == 0
            assert rank.stdout.read().endswith("4.0\n")
