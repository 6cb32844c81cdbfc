"""One training step after `init_distributed()`. Each rank writes a file."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import ncclauto

report = ncclauto.init_distributed()
rank = dist.get_rank()
weight = torch.zeros(1, requires_grad=True)
(weight * (rank + 1)).sum().backward()
dist.all_reduce(weight.grad)
large = torch.ones(1 << 19)
dist.all_reduce(large)
assert large.eq(dist.get_world_size()).all()
result = {
    "weight": (weight - weight.grad / dist.get_world_size()).item(),
    "world_size": dist.get_world_size(),
    "host": os.uname().nodename,
    "report": report.to_dict(),
    "env": dict(os.environ),
}
Path(f"rank{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
