"""`instep run`: ranks die, stall and join, and the job ends as if nothing had happened."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import standin
from harness import ROOT, command, free_port
from linked_hosts import LinkedHosts, is_possible

SCRIPTS = Path(__file__).with_name("run_scripts.py")
RUN = [sys.executable, "-m", "instep", "run"]


@functools.cache
def undisturbed(name, epochs=6):
    with tempfile.TemporaryDirectory() as folder:
        command(sys.executable, SCRIPTS, name, folder, env={"EPOCHS": str(epochs)})
        return Path(folder, "result").read_text()


def words(name, folder, *faults, ranks=3, options=()):
    return [
        *RUN,
        "--job",
        folder / "job",
        "--ranks",
        ranks,
        *options,
        SCRIPTS,
        name,
        folder,
        *faults,
    ]


def run_job(name, folder, *faults, ranks=3, options=(), check=True):
    line = words(name, folder, *faults, ranks=ranks, options=options)
    return command(*line, env={"RANKS": str(ranks)}, check=check, limit=120)


def test_each_workflow_goes_on_after_a_death_also_rank_0s(tmp_path):
    faults = ["prepare:0:1", "forward:3:0", "between:12:2", "predict:0:0", "windows:1:0"]
    done = run_job("whole_job", tmp_path, *(f"{each}:SIGKILL" for each in faults))
    assert (tmp_path / "result").read_text() == undisturbed("whole_job")
    lost = re.findall(r"instep: lost rank (\d), which was killed by SIGKILL", done.stderr)
    assert not re.search("FlightRecorder|BUFFER_SIZE", done.stderr)
    assert lost == ["1", "0", "2", "0", "0"] and done.stderr.count("joined; going on") == 3
    status = command(sys.executable, "-m", "instep", "status", "--job", tmp_path / "job").stdout
    assert status.count("lost rank") == 5 and "ended with status 0" in status
    assert {each.stat().st_mode & 0o777 for each in (tmp_path / "job").iterdir()} == {0o700}


@pytest.mark.slow
def test_nccl_is_aborted_and_made_again_for_each_group(tmp_path):
    def on_standin(folder, *faults, ranks):
        line = words("on_standin", folder, *faults, ranks=ranks)[len(RUN) :]
        launcher = sys.executable, SCRIPTS.with_name("run_on_standin.py"), "run"
        log = command(*launcher, *line, env={"RANKS": str(ranks)}, limit=120).stderr
        return (folder / "result").read_text(), log

    standin.build()
    faults = "sum:0:1:SIGKILL", "forward:9:0:SIGKILL"
    result, log = on_standin(tmp_path / "disturbed", *faults, ranks=2)
    assert result == on_standin(tmp_path / "alone", ranks=1)[0]
    assert log.count("lost rank") == log.count("joined; going on") == 2


@pytest.mark.slow
def test_a_newcomers_death_that_only_some_ranks_see_while_they_connect(tmp_path):
    done = run_job("failed_join", tmp_path, "forward:3:2:SIGKILL")
    assert (tmp_path / "result").read_text() == undisturbed("training")
    assert done.stderr.count("lost rank 2") == 2


@pytest.mark.slow
def test_with_patience_a_stopped_or_stuck_rank_is_dropped(tmp_path):
    faults = "forward:3:0:SIGSTOP", "between:9:1:sleep"
    done = run_job("training", tmp_path, *faults, options=["--patience", 4])
    assert (tmp_path / "result").read_text() == undisturbed("training")
    assert done.stderr.count("lost rank") >= 2
    assert "has finished" in run_job("training", tmp_path, *faults).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [("sharded", "forward:9:0"), ("federated", "client:3:0"), ("labelling", "round:6:0")],
)
def test_ranks_that_cannot_change_all_go_on_from_their_files(tmp_path, name, fault):
    done = run_job(name, tmp_path, f"{fault}:SIGKILL", ranks=2)
    assert (tmp_path / "result").read_text() == undisturbed(name)
    assert "the script begins again" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "faults", "text"),
    [
        ("raising", [], "KeyError: 'on purpose'"),
        ("poisoned", [], r"two ranks have died in the micro-batch of the samples \[6, 7\]"),
        ("forgetful", ["forward:3:0:SIGKILL"], r"model's [\w.]+ has other values.*`state` of"),
        ("sharded_without_checkpoint", ["forward:3:0:SIGKILL"], "PeerLostError"),
    ],
)
def test_what_ends_the_job(tmp_path, name, faults, text):
    done = run_job(name, tmp_path, *faults, check=False)
    assert done.returncode == 1 and re.search(text, done.stderr), done.stderr
    assert not (tmp_path / "result").exists()


@pytest.mark.slow
def test_a_call_whose_result_depends_on_who_is_left_is_refused(tmp_path):
    run_job("refusals", tmp_path, ranks=2)
    named = re.findall(
        r"(\w+)(?:\(\) at \S+run_scripts.py:\d+|'s result) would",
        (tmp_path / "result").read_text().replace("\\", ""),
    )
    assert named == ["combine", "all_gather", "Loader", "all_reduce", "DDP", "global_step"]
    assert re.search("root.*7", (tmp_path / "result").read_text())


@pytest.mark.slow
def test_a_folder_that_others_can_use_is_refused(tmp_path):
    (tmp_path / "job/instep-run.0").mkdir(parents=True)
    (tmp_path / "job/instep-run.0").chmod(0o750)
    assert "other users can use" in run_job("training", tmp_path, check=False).stderr


@pytest.mark.slow
def test_torchrun_starts_a_launcher_for_each_host(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    host = ["sh", "-c", 'INSTEP_HOST=$RANK exec "$@"', "sh"]
    job = words("training", tmp_path, "forward:3:0:SIGKILL", ranks=2, options=["--start", 4])
    done = command(*torchrun, *address, *host, *job, env={"RANKS": "4"})
    assert (tmp_path / "result").read_text() == undisturbed("training")
    assert "joined; going on with 4 ranks" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not is_possible(), reason="needs network namespaces")
@pytest.mark.parametrize("fault", ["link", "host"])
def test_the_job_outlives_a_broken_link_and_a_lost_host(tmp_path, fault):
    line = [
        str(x)
        for x in words("training", tmp_path, "between:5:0:SIGCONT", ranks=2, options=["--start", 4])
    ]
    env = os.environ | {"INSTEP_HOST_TIMEOUT": "3", "INSTEP_ADDRESS": "link0", "EPOCHS": "40"}
    with LinkedHosts() as hosts, contextlib.ExitStack() as stack:
        launchers = [
            subprocess.Popen(["ip", "netns", "exec", x, *line], env=env) for x in hosts.names
        ]
        for each in launchers:
            stack.enter_context(each)
            stack.callback(each.kill)
        while not (tmp_path / "between:5:0:SIGCONT").exists():
            assert launchers[0].poll() is None
            time.sleep(0.005)
        hosts.cut() if fault == "link" else launchers.pop().kill()
        assert [each.wait(200) for each in launchers] == [0] * len(launchers)
    assert (tmp_path / "result").read_text() == undisturbed("training", 40)
    assert "lost rank" in command(*RUN[:-1], "status", "--job", tmp_path / "job").stdout


@pytest.mark.slow
def test_the_demo_ends_with_one_processs_checksum():
    done = command(*RUN, "--ranks", 3, ROOT / "examples/surviving_digits.py", "--epochs", 6)
    assert done.stdout.endswith(", the same\n") and "lost rank 0" in done.stderr
