"""One DDP step after `init_distributed()`, with no `__main__` guard. Each rank writes a file."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import ncclauto

report = ncclauto.init_distributed()
rank = dist.get_rank()
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(torch.tensor([[rank + 1.0]])).sum().backward()
large = torch.ones(1 << 19)
dist.all_reduce(large)
assert large.eq(dist.get_world_size()).all()
result = {
    "weight": -model.weight.grad.item(),
    "world_size": dist.get_world_size(),
    "host": os.uname().nodename,
    "report": report.to_dict(),
    "env": dict(os.environ),
}
Path(f"rank{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
