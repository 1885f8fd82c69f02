"""The ways to start a job, and the tools that users already run."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

import instep
from harness import command, die, free_port, launch, run, torchrun

SUMS = """
import instep, torch, torch.distributed as dist
before = instep.all_gather(instep.rank())
assert not dist.is_initialized()
instep.init()
dist.all_reduce(value := torch.tensor(instep.rank() + 1))
print(f"{before} {value.item()} {dist.get_backend()}\\n", end="")
"""
SUMS_OF_TWO = ["[0, 1] 3 instep"] * 2


@pytest.fixture
def sums(tmp_path):
    (script := tmp_path / "sums.py").write_text(SUMS)
    return script


def test_alone(sums):
    assert command(sys.executable, sums).stdout == "[0] 1 instep\n"


def test_torchrun(sums):
    assert torchrun(sums, 2).splitlines() == SUMS_OF_TWO


@pytest.mark.slow
def test_torchrun_on_two_nodes_with_different_numbers_of_ranks(sums):
    port = free_port()

    def node(number):
        nodes = ["--nnodes", 2, "--node-rank", number, "--nproc-per-node", number + 1]
        address = ["--master-addr", "127.0.0.1", "--master-port", port]
        launcher = [sys.executable, "-m", "torch.distributed.run", *nodes, *address]
        return command(*launcher, sums, env={"INSTEP_HOST": str(number)}).stdout

    with ThreadPoolExecutor() as pool:
        assert "".join(pool.map(node, [0, 1])).count("[0, 1, 2] 6 instep\n") == 3


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(sums):
    launcher = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2
    assert command(*launcher, sys.executable, sums).stdout.splitlines() == SUMS_OF_TWO


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_variables_of_srun(nodes):
    def job(number):
        rank = os.environ["RANK"]
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"):
            del os.environ[name]
        step = {"STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": nodes, "JOB_ID": number}
        step |= {"PROCID": rank, "STEP_NODELIST": "127.0.0.[1-2]"}
        os.environ.update({f"SLURM_{name}": str(value) for name, value in step.items()})
        os.environ["MASTER_PORT"] = str(number)
        instep.init()
        return instep.all_gather(dist.get_rank())

    assert run(job, 2, free_port(), backend=None, hosts=nodes) == [[0, 1]] * 2


def test_a_private_rendezvous_waits_for_a_slow_rank_0_and_torch_may_follow_on_its_port():
    def job():
        time.sleep(0.5 * (instep.rank() == 0))
        first = instep.combine(1)
        dist.init_process_group("gloo")
        instep.init()
        return first, instep.combine(2), dist.get_backend()

    env = {"TORCHELASTIC_USE_AGENT_STORE": "", "MASTER_PORT": str(free_port())}
    assert run(job, 2, backend=None, env=env) == [(2, 4, "gloo")] * 2


def test_losing_the_stores_host_is_an_error(hosts):
    def job():
        if dist.get_rank() == 0:
            die()
        dist.new_group([0, 1])

    env = {"TORCHELASTIC_USE_AGENT_STORE": "", "MASTER_PORT": str(free_port())}
    assert isinstance(launch(job, 2, hosts=hosts, env=env, limit=30)[1].error, dist.DistError)


@pytest.mark.skipif(
    subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode != 0,
    reason="takes the privilege to rename the host",
)
@pytest.mark.slow
def test_a_host_whose_name_does_not_resolve():
    rename = "import socket; socket.sethostname('no-such-host.invalid'); import instep;"
    code = f"{rename} print(instep.spawn(instep.combine, 2, 1))"
    assert command("unshare", "--uts", sys.executable, "-c", code).stdout == "[2, 2]\n"


NOTEBOOK = """
import dataclasses, instep, torch

@dataclasses.dataclass
class Score:
    value: int

scale = 10
def work(offset):
    torch.backends.cudnn.benchmark = bool(torch.ops.aten)  # Modules of classes of their own.
    return instep.all_gather(Score(scale * instep.rank() + offset))

assert instep.spawn(work, 2, 1) == [[Score(1), Score(11)]] * 2
print("done")
"""


def test_spawn_takes_functions_and_classes_that_are_in_no_file():
    assert command(sys.executable, "-c", NOTEBOOK).stdout == "done\n"


def test_spawn_raises_the_first_cause_and_ends_the_other_ranks():
    def job():
        if instep.rank() == 1:
            raise KeyError("no such volume")
        time.sleep(600)

    with pytest.raises(instep.RemoteError, match="no such volume") as caught:
        instep.spawn(job, 2)
    assert caught.value.ranks == [1]
    assert isinstance(caught.value.__cause__, KeyError)
    assert f'test_starting.py", line {job.__code__.co_firstlineno + 2}' in str(caught.value)


WORKERS = """
import dataclasses, instep, torch

@dataclasses.dataclass
class Sample:
    square: int

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return Sample(index * index)

def load():
    loader = torch.utils.data.DataLoader(
        Squares(), batch_size=None, num_workers=1, multiprocessing_context="forkserver"
    )
    return list(loader)

print(instep.spawn(load, 1))
"""


@pytest.mark.slow
def test_workers_that_are_not_forked_find_classes_that_are_in_no_file():
    shown = command(sys.executable, "-c", WORKERS).stdout
    assert shown == "[[Sample(square=0), Sample(square=1), Sample(square=4)]]\n"


def test_spawn_ends_the_ranks_that_wait_for_one_that_never_joins():
    class Import:
        def __reduce__(self):
            return exec, ("import os\nif os.environ['RANK'] == '1': import no_such_module",)

    waiting, failed = instep.spawn(print, 2, Import(), keep_going=True)
    assert isinstance(failed.__cause__, ModuleNotFoundError)
    assert isinstance(waiting, instep.PeerLostError) and waiting.ranks == [1]


def test_spawn_can_let_the_others_live():
    def job():
        if instep.rank() == 0:
            os._exit(3)
        time.sleep(4)
        return "survived"

    lost, survivor = instep.spawn(job, 2, keep_going=True)
    assert isinstance(lost, instep.PeerLostError) and "status 3" in str(lost)
    assert survivor == "survived"


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: instep.spawn(print, 0), ValueError),
        (lambda: instep.spawn(2, print), TypeError),
        (lambda: instep.init(timeout=-1), ValueError),
        (lambda: instep.init(timeout="1"), TypeError),
        (lambda: instep.barrier(group=[0]), TypeError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error, match=r"ranks|fn|timeout|group"):
        call()


# Neither script mentions instep. Both compare with one process, and say who carried the data.
COMMON = """
import torch
torch.manual_seed(0)
x, y = torch.randn(16, 3), torch.randn(16, 1)
net, alone = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
alone.load_state_dict(net.state_dict())
reference = torch.optim.SGD(alone.parameters(), lr=0.1)
for _ in range(3):
    reference.zero_grad()
    torch.nn.functional.mse_loss(alone(x), y).backward()
    reference.step()
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8)

def report(profile):
    torch.testing.assert_close(net.weight, alone.weight)
    names = {event.name for event in profile.events() if event.name.endswith(":all_reduce")}
    print(f"carried by {sorted(names)}\\n", end="")
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3,
    logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
with torch.profiler.profile() as profile:
    trainer.fit(Model(), loader)
report(profile)
"""
ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
optimiser = torch.optim.SGD(net.parameters(), lr=0.1)
model, optimiser, batches = accelerator.prepare(net, optimiser, loader)
with torch.profiler.profile() as profile:
    for _ in range(3):
        for inputs, targets in batches:
            optimiser.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimiser.step()
report(profile)
"""
CARRIED = "carried by ['instep:all_reduce']"


@pytest.mark.slow
def test_lightning_runs_unedited_on_instep(tmp_path):
    pytest.importorskip("lightning")
    (script := tmp_path / "train.py").write_text(COMMON + LIGHTNING)
    shown = command(sys.executable, script, env={"INSTEP_REPLACE_GLOO": "1"}, cwd=tmp_path).stdout
    assert shown.count(CARRIED) == 2


def test_ddp_reads_no_stray_memory_when_it_takes_instep_for_gloo():
    code = (
        "import torch, torch.distributed as dist;"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1);"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1));"
        "print(model._get_ddp_logging_data().get('gloo_num_threads', 0))"
    )
    settings = {"INSTEP_REPLACE_GLOO": "1", "MALLOC_PERTURB_": "165"}
    assert command(sys.executable, "-c", code, env=settings).stdout == "0\n"


@pytest.mark.slow
def test_accelerate_runs_unedited_on_instep(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "train.py").write_text(COMMON + ACCELERATE)
    assert torchrun(script, 2, env={"INSTEP_REPLACE_GLOO": "1"}).count(CARRIED) == 2


@pytest.mark.parametrize(("setting", "first"), [("", "torch"), ("1", "instep")])
def test_gloo_is_replaced_only_on_request(setting, first):
    code = (
        f"import {first}, sys, torch, torch.distributed as dist;"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1);"
        "print(dist.group.WORLD._get_backend(torch.device('cpu')).name(), 'instep' in sys.modules)"
    )
    shown = command(sys.executable, "-c", code, env={"INSTEP_REPLACE_GLOO": setting}).stdout
    assert shown.splitlines()[-1] == ("instep True" if setting else "gloo False")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_store_for_loopback_listens_nowhere_else(host):
    def job():
        instep.init()
        rows = [
            row.split()
            for table in Path("/proc/net").glob("tcp*")
            for row in table.read_text().splitlines()
        ]
        found = {row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")}
        instep.barrier()
        return found

    port = free_port()
    store = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": ""}
    assert run(job, 2, backend=None, env=store) == [{f"0100007F:{port:04X}"}] * 2
