"""Makes the installed torch pass for a CUDA build on the simulated machine.

Copied to a folder named `torch` on PYTHONPATH, it imports the real torch and patches it: "cuda"
tensors live on the CPU, and the "nccl" backend is a gloo group whose all-reduces and sends go
through the stand-in libnccl.
"""

import ctypes
import importlib
import os
import sys
from ctypes import CDLL, byref, c_size_t, c_void_p
from unittest import mock

here = os.path.dirname(__file__)
path, sys.path[:] = sys.path[:], [p for p in sys.path if p != os.path.dirname(here)]
del sys.modules["torch"]
# A real CUDA build then takes the stand-in for its libnccl, and never calls what that lacks.
nccl = ctypes.CDLL(os.path.join(here, "lib/libtorch_cuda.so"))
sys.setdlopenflags(os.RTLD_LAZY)
with mock.patch(
    "ctypes.CDLL", lambda name, *a, **k: CDLL(None if "libnccl" in str(name) else name, *a, **k)
):
    torch = importlib.import_module("torch")
sys.path[:] = path
torch.__spec__.origin = __file__
dist = importlib.import_module("torch.distributed")
cuda = ctypes.CDLL("libcuda.so.1")
state = {"device": None, "comm": None, "nccl": False}
real = {
    name: getattr(dist, name) for name in ("init_process_group", "all_reduce", "batch_isend_irecv")
}
real_empty = torch.empty


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(status, what="NCCL error"):
    if status:
        raise RuntimeError(f"{what} {status}")


def device_count():
    count = ctypes.c_int()
    return 0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)) else count.value


def set_device(device):
    context = c_void_p()
    check(101 * (device >= device_count()), "CUDA error")
    check(cuda.cuDevicePrimaryCtxRetain(byref(context), device), "CUDA error")
    cuda.cuCtxSetCurrent(context)
    state["device"] = device


def synchronize():
    while cuda.cuStreamQuery(None):
        os.sched_yield()


def communicator():
    if state["comm"] is None:
        # Faults that only torch's way of calling NCCL meets.
        os.environ["SIM_FAULTS"] = os.environ.get(
            "SIM_TORCH_FAULTS", os.environ.get("SIM_FAULTS", "")
        )
        unique, comm, store = UniqueId(), c_void_p(), dist.distributed_c10d._get_default_store()
        if dist.get_rank() == 0:
            check(nccl.ncclGetUniqueId(byref(unique)))
            store.set("id", bytes(unique).hex())
        unique = UniqueId.from_buffer_copy(bytes.fromhex(store.get("id").decode()))
        check(nccl.ncclCommInitRank(byref(comm), dist.get_world_size(), unique, dist.get_rank()))
        state["comm"] = comm
    return state["comm"]


def init_process_group(backend=None, *arguments, device_id=None, **keywords):
    state.update(nccl="nccl" in str(backend), comm=None)
    real["init_process_group"]("gloo", *arguments, **keywords)
    dist.distributed_c10d._backend = backend


def all_reduce(tensor, **keywords):
    if not state["nccl"]:
        return real["all_reduce"](tensor, **keywords)
    at = c_void_p(tensor.data_ptr())
    return check(nccl.ncclAllReduce(at, at, c_size_t(tensor.numel()), 2, 0, communicator(), None))


def batch_isend_irecv(operations):
    if not state["nccl"]:
        return real["batch_isend_irecv"](operations)
    for one in operations:
        call = nccl.ncclSend if one.op is dist.isend else nccl.ncclRecv
        size = c_size_t(one.tensor.numel())
        check(call(c_void_p(one.tensor.data_ptr()), size, 2, one.peer, communicator(), None))
    check(nccl.ncclGroupEnd())
    return []


torch.empty = lambda *sizes, device=None, **keywords: real_empty(*sizes, **keywords)
torch._C._cuda_hasPrimaryContext = lambda device: state["device"] == device
vars(torch.cuda).update(
    device_count=device_count,
    set_device=set_device,
    synchronize=synchronize,
    is_available=lambda: device_count() > 0,
    is_initialized=lambda: state["device"] is not None,
    current_device=lambda: state["device"] or 0,
)
vars(dist).update(
    init_process_group=init_process_group,
    all_reduce=all_reduce,
    batch_isend_irecv=batch_isend_irecv,
    is_nccl_available=lambda: True,
)
