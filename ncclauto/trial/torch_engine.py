"""The torch engine: NCCL or gloo, through `torch.distributed`."""

import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ncclauto.trial.worker import BUFFER, Share

_NEVER = timedelta(days=1)  # deadlines are held from outside


class Engine:
    def __init__(self, task: dict[str, Any]) -> None:
        self.task = task
        self.on_gpu = task["backend"] == "nccl"
        self.buffer: Any = None
        self.server: Any = None
        if self.on_gpu and not dist.is_nccl_available():
            raise RuntimeError("Distributed package doesn't have NCCL built in")

    def open_device(self) -> None:
        torch.set_num_threads(1)
        if self.on_gpu:
            torch.cuda.set_device(self.task["device"])
        device = "cuda" if self.on_gpu else "cpu"
        self.buffer = torch.empty(BUFFER // 4, dtype=torch.int32, device=device)

    def connect(self, share: Share) -> None:
        host, port = self.task["store"]

        def serve() -> str:
            self.server = dist.TCPStore("127.0.0.1", 0, -1, True, _NEVER)
            return str(self.server.port)

        port = port or int(share(serve))
        client = self.server or dist.TCPStore(host, port, -1, False, _NEVER)
        dist.init_process_group(
            self.task["backend"],
            store=dist.PrefixStore(self.task["prefix"], client),
            rank=self.task["rank"],
            world_size=self.task["world"],
            timeout=_NEVER,
        )
        if self.on_gpu:  # torch makes the communicator when the first collective is queued
            dist.all_reduce(self.buffer[-1:], async_op=True)

    def write(self, offset: int, data: bytes) -> None:
        if self.on_gpu:
            values = torch.frombuffer(bytearray(data), dtype=torch.int32)
            self._part(offset, len(data)).copy_(values)
        else:
            ctypes.memmove(self.buffer.data_ptr() + offset, data, len(data))

    def read(self, offset: int, size: int) -> bytes:
        values = self._part(offset, size).cpu()
        return ctypes.string_at(values.data_ptr(), size)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def all_reduce(self, size: int) -> None:
        dist.all_reduce(self._part(0, size))

    def exchange(self, size: int, to: int, source: int) -> None:
        send = dist.P2POp(dist.isend, self._part(0, size), to)
        receive = dist.P2POp(dist.irecv, self._part(size, size), source)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    def _part(self, offset: int, size: int) -> Any:
        return self.buffer[offset // 4 : (offset + size) // 4]
