"""The simulated machine: C stand-ins for libnccl, libcuda, NVML and what NCCL loads.

They are found through LD_LIBRARY_PATH and set up through variables:

SIM_FAULTS       "part=effect ...". nccl.c and nccl_choices.h name the parts. Effects: crash (inside
                 the part's own library, where it has one), bare-crash (no backtrace), hang, exit,
                 error (with NCCL's usual line), quiet (an error without it), corrupt.
SIM_GPUS, SIM_NVLINK (all, pairs, none), SIM_NCCL, SIM_CUDA, SIM_DRIVER    the hardware and versions
SIM_CUDA_ERROR, SIM_NVML_ERROR, SIM_EXCLUSIVE, SIM_MEMORY_FULL, SIM_MIG, SIM_BUSY_GPU    its state
SIM_NO_P2P       the GPUs offer no P2P, as GeForce cards do not
SIM_CONNECT_MS   silence while connecting
SIM_BAD_STARTS   the part "flap" is in use for this many communicators
SIM_GOOD_GID     the part "gid" is in use with any other index, and "pinned-gid" unless that is -1
SIM_CORRUPT_RANK the only rank whose data is damaged
SIM_SHM_UNLOGGED odd ranks do not log their /dev/shm file, as if stopped just after making it
SIM_NEEDS        connecting hangs unless this variable is set
SIM_DIR          where the libraries record contexts, communicators and /dev/shm files
"""

import os
import shutil
import subprocess
from pathlib import Path

from ncclauto.host.libraries import find_torch

SOURCE = Path(__file__).parent
REAL_NCCL = find_torch().has_nccl  # the installed torch would bring its own


def build(folder):
    """Compile everything into `folder`. Each plugin gets a folder, so that tests can choose."""

    def cc(output, source, *flags):
        output = folder / output
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [
            os.environ.get("CC", "cc"),
            "-shared",
            "-fPIC",
            "-O2",
            "-ftree-vectorize",
            "-Wall",
        ]
        command += ["-o", output, f"-Wl,-soname,{output.name}", SOURCE / source, *flags]
        subprocess.run(command, check=True)

    cc("driver/libcuda.so.1", "cuda.c")
    cc("driver/libnvidia-ml.so.1", "nvml.c")
    cc("driver/libibverbs.so.1", "backends.c", '-DPART="verbs"')
    cc("nccl/libnccl.so.2", "nccl.c", folder / "driver/libcuda.so.1", "-ldl")
    for part, kind in (("plugin", "net"), ("tuner", "tuner"), ("env", "env")):
        cc(f"{kind}/libnccl-{kind}.so", "backends.c", f'-DPART="{part}"')
    linked = (
        "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN/../../../nccl",
        folder / "nccl/libnccl.so.2",
    )
    own_name = "-Wl,-soname,libsim_torch.so"  # a real CUDA build must still load its own
    cc("python/torch/lib/libtorch_cuda.so", "backends.c", '-DPART="torch"', own_name, *linked)
    shutil.copy(SOURCE / "torch_overlay.py", folder / "python/torch/__init__.py")
    (folder / "python/torch/version.py").write_text("__version__ = '2.13.0+sim'\ncuda = '12.4'\n")
    if REAL_NCCL:
        (folder / "cpu/torch").mkdir(parents=True, exist_ok=True)
        shutil.copy(SOURCE / "cpu_overlay.py", folder / "cpu/torch/__init__.py")
        (folder / "cpu/torch/version.py").write_text("__version__ = '2.13.0+cpu'\n")
    return folder


def sysfs(folder, devices, gid=None, down=(), roce=()):
    """An RDMA tree as the kernel lays it out. With `gid`, ports are RoCE and that entry routes."""
    for name in devices:
        port = folder / "class/infiniband" / name / "ports/1"
        (port / "gids").mkdir(parents=True, exist_ok=True)
        (port / "gid_attrs/types").mkdir(parents=True, exist_ok=True)
        (port / "state").write_text("1: DOWN\n" if name in down else "4: ACTIVE\n")
        (port / "link_layer").write_text("Ethernet\n" if gid or name in roce else "InfiniBand\n")
        local, routable = "fe80:0000:0000:0000:0a00:27ff:fe00:0001", "0000:" * 5 + "ffff:0a00:0001"
        entries = {0: (local, "IB/RoCE v1"), 1: (local, "RoCE v2")}
        if gid:
            entries |= {gid - 1: (routable, "IB/RoCE v1"), gid: (routable, "RoCE v2")}
        for index in range(8):
            value, kind = entries.get(index, (":".join(["0000"] * 8), None))
            (port / f"gids/{index}").write_text(value + "\n")
            if kind:
                (port / f"gid_attrs/types/{index}").write_text(kind + "\n")
    return folder


def variables(libraries, folder, faults="", plugins=(), hcas=0, gid=None, cuda_torch=False, **more):
    """The environment of one simulated host. Lower-case keywords become SIM_* variables."""
    folder.mkdir(parents=True, exist_ok=True)
    tree = sysfs(folder / f"sys-{hcas}-{gid}", [f"mlx5_{n}" for n in range(hcas)], gid)
    env = {
        "LD_LIBRARY_PATH": ":".join(str(libraries / name) for name in ("driver", "nccl", *plugins)),
        "SYSFS_PATH": tree,
        "SIM_DIR": folder,
        "SIM_FAULTS": faults,
        "SIM_GPUS": 4,
    }
    if cuda_torch or REAL_NCCL:
        env["PYTHONPATH"] = libraries / ("python" if cuda_torch else "cpu")
    if gid:
        env["SIM_GOOD_GID"] = gid
    env |= {f"SIM_{k.upper()}" if k.islower() else k: value for k, value in more.items()}
    return {name: str(value) for name, value in env.items()}
