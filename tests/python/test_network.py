"""Two hosts with a real link between them."""

import time

import pytest

import linked_hosts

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


@pytest.mark.skipif(not linked_hosts.is_possible(), reason="takes the privilege to make namespaces")
@pytest.mark.timeout(120)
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
