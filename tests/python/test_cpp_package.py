"""The installed C++ package, used from another project. `make test-cpp` builds what it installs."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ROOT, command, free_port

BUILD = ROOT / "build" / "cpp"

pytestmark = pytest.mark.skipif(not BUILD.exists(), reason="needs `make test-cpp` first")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    command("cmake", "--install", BUILD, "--prefix", folder / "prefix")
    command(
        "cmake", "-S", ROOT / "examples/cpp", "-B", folder, f"-DCMAKE_PREFIX_PATH={folder}/prefix"
    )
    command("cmake", "--build", folder)
    return folder / "logistic_regression"


def test_any_launcher_and_number_of_ranks_learns_the_same_model(example):
    alone = command(example).stdout
    assert float(alone.split("accuracy ")[1].split("%")[0]) > 95
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--no-python",
        "--master-port",
        free_port(),
    )
    assert command(*torchrun, "--nproc-per-node", 3, example).stdout == "3" + alone[1:]
    if shutil.which("mpirun"):
        mpirun = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2
        assert command(*mpirun, example).stdout == "2" + alone[1:]


def test_ctrl_c_stops_a_rank_that_waits_for_the_others_and_leaves_nothing(example):
    def sockets():
        """instep's, of every job on this host: the names by inode."""
        rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
        return {f"socket:[{row[6]}]": row[-1] for row in rows if "@instep/" in row[-1]}

    def opened_by(process):
        known, names = sockets(), set()
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError, KeyError):
                names.add(known[str(descriptor.readlink())])
        return names

    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    with subprocess.Popen(
        example,
        env={**os.environ, **place},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as rank:
        try:
            while not (opened := opened_by(rank)) and rank.poll() is None:
                time.sleep(0.01)
            rank.send_signal(signal.SIGINT)
            assert rank.wait(10) == -signal.SIGINT
        finally:
            rank.kill()
    assert opened and opened.isdisjoint(sockets().values())
