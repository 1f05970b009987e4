"""Work whose samples are slow, remote or uneven."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import io
import multiprocessing
import random
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from .workloads import Jpeg, Small

LATENCY = 0.02


class Remote(Small):
    batch_size = 16

    def __getitem__(self, index: int) -> Any:
        time.sleep(LATENCY)
        return super().__getitem__(index)


class RemoteAndRandom(Remote):
    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index)[0], random.random()


class Stragglers(Remote):
    def __getitem__(self, index: int) -> Any:
        time.sleep(0.2 if random.Random(index).random() < 0.01 else 0.002)
        return self.row(index), index


class Millisecond(Small):
    """Its batches are just slow enough to be timed closely."""

    def __getitem__(self, index: int) -> Any:
        return self.row(sum(range(2500))), index


class Download(Remote):
    """A JPEG's bytes, over a connection that each thread keeps open."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.port = port

    def __getitem__(self, index: int) -> Any:
        if not hasattr(_local, "connection"):
            _local.connection = http.client.HTTPConnection("127.0.0.1", self.port)
        _local.connection.request("GET", f"/{index}")
        return _local.connection.getresponse().read()


_local = threading.local()


def augment(jpeg: bytes) -> Any:
    from PIL import Image

    left = random.randrange(500 - 224)
    top = random.randrange(375 - 224)
    image = Image.open(io.BytesIO(jpeg)).crop((left, top, left + 224, top + 224))
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


class DownloadAndAugment(Download):
    def __getitem__(self, index: int) -> Any:
        return augment(super().__getitem__(index))


@contextlib.contextmanager
def jpeg_server() -> Iterator[int]:
    """Its port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.Process(target=lambda: asyncio.run(_serve(listener)), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


async def _serve(listener: socket.socket) -> None:
    files = Jpeg().rows

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(LATENCY)
                body = files[int(request.split()[1][1:]) % len(files)]
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    await (await asyncio.start_server(answer, sock=listener)).serve_forever()


def records(length: int) -> Iterator[dict[str, Any]]:
    return ({"path": f"images/{number}.jpg", "boxes": [number]} for number in range(length))


class Annotations:
    def __init__(self, records: Any) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> int:
        record = self.records[index]
        return len(record["path"]) + record["boxes"][0]
