"""The package as users get it. docs/testing.md says what the slow tests need."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import scenarios
from support import ROOT, TRAIN, alive, wait_for


def test_a_user_without_rights_and_with_a_read_only_home(shell, machine, needs):
    before = ()
    if os.geteuid() == 0:
        needs("setpriv")
        before = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    for name in ("home", "tmp"):
        (shell.folder / name).chmod(0o555)
    assert shell.run(*before, "touch", "home/x").status != 0
    ended = shell.run(
        *before, "ncclauto", "run", "printenv", "NCCL_IB_DISABLE", env=machine("verbs=crash")
    )
    assert (ended.status, ended.out) == (0, "1\n")
    assert shell.run(*before, "ncclauto", "probe", "--save", "home/env.sh").status == 2


def main_job(shell, machine, programs, port):
    """Probe past a segfault, run each other command, then train on gloo, with the programs of another environment."""
    shell.env["PATH"] = f"{programs}:{os.defpath}"
    ended = shell.run(
        "sh",
        "-c",
        "ncclauto probe --save env.sh && . ./env.sh && printenv NCCL_IB_DISABLE",
        env=machine("verbs=crash"),
    )
    assert ended.out.endswith("\n1\n") and str(programs) in ended.out, ended
    healthy = machine(gpus=2, hcas=1, driver="580.65.06", cuda=13000)  # for torch on CUDA 13
    for command in (
        "bench --cards",
        "doctor --json > good.json",
        "doctor --baseline good.json",
        "inspect",
        "explain good.json",
        "run -- true",
        "probe -- true",
    ):
        ended = shell.run("sh", "-c", f"ncclauto {command}", env=healthy)
        assert ended.status == 0, (command, ended)
    launch = (
        programs / "python",
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        2,
        "--master_port",
        port,
    )
    ended = shell.run(*launch, TRAIN)
    assert ended.status == 0 and shell.results(2)[0]["report"]["verified"], ended
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = [shell.start("python", TRAIN, env=place | {"RANK": n}) for n in range(2)]
    assert not [ended for ended in map(shell.finish, ranks) if ended.status]
    hung_job(shell, launch)


def hung_job(shell, launch):
    script = ROOT / "tests/scripts/hanging_job.py"
    job = shell.start("ncclauto", "run", "--watch", 4, "--", *launch, script, "sleep")
    expected = "[finding rank-stuck; ranks 1; hosts"
    try:
        wait_for(lambda: expected in job.logs[1].read_text().rpartition("gone on")[2], 120)
    finally:
        job.terminate()
        shell.finish(job)


@pytest.mark.slow
@pytest.mark.installs
@pytest.mark.parametrize(
    ("conda", "pypi"),
    [(("python=3.10", "pytorch=2.0=cpu*"), ()), (("python=3.13",), ("torch==2.16.0",))],
    ids=["oldest", "newest"],
)
def test_installs_with_the_oldest_and_newest_versions(
    shell, machine, libraries, needs, port, conda, pypi
):
    needs("micromamba")
    prefix, clone = shell.folder / "env", shell.folder / "clone"
    pip = (prefix / "bin/python", "-m", "pip", "-q")

    def do(*command):
        subprocess.run(command, check=True)

    root = ("-r", shell.folder / "mamba", "-p", prefix)
    do("micromamba", "create", "-qy", *root, "-c", "conda-forge", "pip", "uv", *conda)
    if pypi:
        do(prefix / "bin/uv", "pip", "install", "-q", "-p", pip[0], *pypi)
    do("git", "clone", "-q", ROOT, clone)
    do(*pip, "wheel", "--no-deps", "-w", shell.folder, clone)
    shell.env["NCCLAUTO_NCCL_LIB"] = libraries / "nccl/libnccl.so.2"  # and not a CUDA torch's own
    (torch,) = prefix.glob("lib/python3.??/site-packages/torch-*-info")
    for package in (*shell.folder.glob("*.whl"), f"git+file://{clone}"):
        do(*pip, "install", package)
        assert torch.exists(), "pip replaced torch"
        main_job(shell, machine, prefix / "bin", port)
        do(*pip, "uninstall", "-y", "ncclauto")
        # Otherwise the next `inspect` may report the hung job that this round has cancelled.
        shutil.rmtree(shell.folder / "home/.cache", ignore_errors=True)
    shutil.rmtree(prefix)


@pytest.mark.slow
def test_soak(shell, libraries, port, isolated):
    """200 probes over mixed faults while every core is busy."""
    table = [s for s in scenarios.SINGLES + scenarios.QUIET + scenarios.STACKS[:4] if s.nodes == 1]
    table += [scenarios.Scenario("healthy", "", "", {})] * 4
    table += [scenarios.Scenario("hopeless", "", "start=crash", None)] * 2
    table = random.Random(0).choices(table, k=200)
    for _ in os.sched_getaffinity(0):
        shell.start("sh", "-c", "while :; do :; done")
    reports = scenarios.probe_all(table, shell, libraries, port)
    assert [r["env"] if r["ok"] else None for r in reports] == [scenario.fix for scenario in table]
    assert len({report["open_files"] for report in reports}) == 1
    assert not any(report["children"] for report in reports)
    made = shell.folder / "sim"
    assert not any(map(alive, (made / "contexts").read_text().split()[::2]))
    assert not any(Path(name).exists() for name in (made / "shm").read_text().split())
    assert not list((shell.folder / "tmp").iterdir())
