"""Makes a CUDA build of torch pass for a CPU build, so that the stand-in NCCL is the one found."""

import importlib
import os
import sys

path = sys.path[:]
sys.path.remove(os.path.dirname(os.path.dirname(__file__)))
del sys.modules["torch"]
torch = importlib.import_module("torch")
sys.path[:] = path
torch.__spec__.origin = __file__
torch.cuda.is_available = torch.distributed.is_nccl_available = lambda: False
