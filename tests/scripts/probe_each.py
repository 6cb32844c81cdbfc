"""Probe under each environment in plans.json, as one node. Prints one report per line."""

import json
import os
import sys
from pathlib import Path

import ncclauto

port, timeout, node = sys.argv[1:]
clean = dict(os.environ)
for nodes, env in json.loads(Path("plans.json").read_text()):
    if int(node) < nodes:
        os.environ.clear()
        os.environ.update(clean | env | {"NCCL_HOSTID": node})
        place = {
            "nnodes": nodes,
            "node_rank": node,
            "master_addr": "127.0.0.1",
            "master_port": port,
        }
        report = ncclauto.probe(trial_timeout=timeout, cache=False, **place)
        left = {
            "open_files": len(os.listdir("/proc/self/fd")),
            "children": Path("/proc/thread-self/children").read_text(),
        }
        print(json.dumps(report.to_dict() | left), flush=True)
