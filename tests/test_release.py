"""The package as users get it. docs/testing.md says what the slow tests need."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scenarios
from support import ROOT, TRAIN, alive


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
    """Probe past a segfault, then train on gloo, with the programs of another environment."""
    shell.env["PATH"] = f"{programs}:{os.defpath}"
    ended = shell.run(
        "sh",
        "-c",
        "ncclauto probe --save env.sh && . ./env.sh && printenv NCCL_IB_DISABLE",
        env=machine("verbs=crash"),
    )
    assert ended.out.endswith("\n1\n") and str(programs) in ended.out, ended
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


@pytest.mark.slow
@pytest.mark.installs
@pytest.mark.parametrize("source", ["wheel", "git", "folder"])
def test_each_way_of_installing(shell, machine, port, source):
    venv, clone = shell.folder / "venv", shell.folder / "clone"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    package = {"git": f"git+file://{clone}", "folder": clone}.get(source)
    if source == "wheel":
        subprocess.run(
            [venv / "bin/pip", "wheel", "-q", "--no-deps", "-w", venv, clone], check=True
        )
        (package,) = venv.glob("*.whl")
    subprocess.run([venv / "bin/pip", "install", "-q", "torch==2.13.0", package], check=True)
    shutil.rmtree(clone)
    main_job(shell, machine, venv / "bin", port)


@pytest.mark.slow
@pytest.mark.installs
@pytest.mark.parametrize(("python", "torch"), [("3.10", "2.0"), ("3.13", "2.14")])
def test_the_oldest_and_newest_versions(shell, machine, needs, port, python, torch):
    needs("micromamba")
    prefix = shell.folder / "env"
    packages = (f"python={python}", f"pytorch={torch}=cpu*", "pip")
    subprocess.run(
        [
            "micromamba",
            "create",
            "-qy",
            "-r",
            shell.folder / "mamba",
            "-p",
            prefix,
            "-c",
            "conda-forge",
            *packages,
        ],
        check=True,
    )
    subprocess.run(["git", "clone", "-q", ROOT, shell.folder / "clone"], check=True)
    subprocess.run(
        [prefix / "bin/python", "-m", "pip", "install", "-q", shell.folder / "clone"], check=True
    )
    main_job(shell, machine, prefix / "bin", port)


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
