"""`ncclauto run`."""

import os
import signal
import sys

import pytest

from support import parametrize_first_by_default, wait_for


def test_the_command_takes_over_the_process(shell, machine):
    script = 'echo "$$ $NCCL_IB_DISABLE $1"; cat; grep SigIgn /proc/self/status; exit 7'
    (shell.folder / "input").write_text("typed\n")
    with (shell.folder / "input").open() as stdin:
        process = shell.start(
            "ncclauto",
            "run",
            "--",
            "sh",
            "-c",
            script,
            "sh",
            "--json",
            env=machine("verbs=crash"),
            stdin=stdin,
        )
    ended = shell.finish(process)
    ignored = shell.run("grep", "SigIgn", "/proc/self/status").out
    assert (ended.status, ended.out) == (7, f"{process.pid} 1 --json\ntyped\n{ignored}")
    assert "starting sh with NCCL_IB_DISABLE=1, after a trial on 4 ranks passed\n" in ended.err


def test_signals_are_the_commands_own(shell, machine):
    process = shell.start("ncclauto", "run", "sh", "-c", "touch up; exec sleep 60", env=machine())
    wait_for((shell.folder / "up").exists)
    os.kill(process.pid, signal.SIGINT)
    assert shell.finish(process).status == -signal.SIGINT


def test_the_command_does_not_start_when_nothing_works(shell, machine):
    assert (
        shell.run("ncclauto", "run", "--", "touch", "ran", env=machine("start=crash")).status == 1
    )
    assert not (shell.folder / "ran").exists()


def test_a_missing_command_is_found_out_before_any_trial(shell, machine):
    ended = shell.run("ncclauto", "run", "--", "torchrnu", env=machine())
    assert (ended.status, ended.err.count("\n")) == (127, 1)
    assert shell.run("ncclauto", "run", "--").status == 2


@parametrize_first_by_default(
    ("change", "source"),
    [
        ("CUDA_VISIBLE_DEVICES=1", "inherited"),
        ("CUDA_VISIBLE_DEVICES=1,2", "search"),
        ("NCCL_IB_TC=5", "search"),
        ("FI_PROVIDER=tcp", "search"),
        ("UCX_TLS=rc", "search"),
        ("NCCL_CONF_FILE=other.conf", "search"),
        ("NCCLAUTO_SKIP=p2p-off", "search"),
    ],
)
def test_a_script_inside_probes_again_only_for_another_job(shell, machine, change, source):
    (shell.folder / "other.conf").write_text("NCCL_IB_TC=5\n")
    code = "import ncclauto; r = ncclauto.configure(); print(r.source, r.env)"
    env = machine("verbs=crash", CUDA_VISIBLE_DEVICES="0,1")
    ended = shell.run("ncclauto", "run", "--", "env", change, sys.executable, "-c", code, env=env)
    assert ended.out == source + " {'NCCL_IB_DISABLE': '1'}\n"


@pytest.fixture
def warnings(shell, machine):
    """What `run` says about a launcher's command line. The launcher itself only has to exist."""

    def run(name, *arguments, first_line="#!/bin/sh", **env):
        program = shell.folder / name
        program.write_text(first_line + "\n")
        program.chmod(0o755)
        ended = shell.run(
            "ncclauto", "run", "--", f"./{name}", *arguments, env=machine(gpus=8, **env)
        )
        assert ended.status == 0, ended
        return ended.text

    return run


@parametrize_first_by_default(
    ("flags", "moves_to"),
    [
        (["--num_gpus", "2"], "0,1"),
        (["--include=localhost:0,1"], "0,1"),
        (["--hostfile", "hosts", "--master_port", "1"], "0,1"),
        (["--num_gpus=1"], "0"),
        (["--include", "localhost:4,5"], None),
        ([], None),
    ],
)
def test_deepspeed_flags_that_leave_the_jobs_gpus(shell, warnings, flags, moves_to):
    (shell.folder / "hosts").write_text("localhost slots=2\n")
    text = warnings("deepspeed", *flags, "train.py", "--num_gpus", "3", CUDA_VISIBLE_DEVICES="4,5")
    assert f"would move it to {moves_to}:" in text if moves_to else "would move" not in text


@parametrize_first_by_default(
    ("command", "warns"),
    [
        ("torchrun --nnodes=2 train.py", True),
        ("torchrun --nnodes 1 train.py --nnodes 2", False),
        ("srun -N4 python train.py", True),
        ("mpirun -H a:8,b:8 python train.py", True),
        ("accelerate launch --num_machines 2 train.py", True),
    ],
)
def test_a_command_that_spans_more_hosts(warnings, command, warns):
    assert ("but the probe tested 1 host" in warnings(*command.split())) == warns


@parametrize_first_by_default(
    ("command", "flag"),
    [
        ("torchrun --nproc-per-node 9 train.py", "--nproc-per-node 9"),
        ("torchrun --nproc_per_node=16 train.py", "--nproc_per_node=16"),
        ("torchrun --nproc-per-node 8 train.py --nproc 9", None),
        ("torchrun --nproc-per-node gpu train.py", None),
        ("accelerate launch --num_processes 9 train.py", "--num_processes 9"),
        ("deepspeed --num_gpus 9 train.py", "--num_gpus 9"),
        ("srun -n9 python train.py", "-n9"),
        ("mpirun -np 9 python train.py", "-np 9"),
    ],
)
def test_a_launcher_that_asks_for_more_ranks_than_were_tested(warnings, command, flag):
    text = warnings(*command.split())
    assert f"`{flag}` asks for" in text if flag else "asks for" not in text


def test_a_command_in_another_python_environment(shell, warnings):
    (shell.folder / "other").mkdir()
    (shell.folder / "other/python3").symlink_to(sys.executable)
    assert "another Python" in warnings("tool", first_line=f"#!{shell.folder}/other/python3")
    assert "another Python" not in warnings("tool", first_line=f"#!{sys.executable}")
