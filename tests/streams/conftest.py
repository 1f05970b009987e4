import subprocess
import sys
import uuid
from typing import Any, NamedTuple

import pytest

# Runs moto's server until standard input closes. Its own command is no use, since `-p 0` does not print the port.
MOTO = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class Bucket(NamedTuple):
    url: str
    options: dict
    system: Any  # the instance that fsspec shares with the readers


def s3_options(endpoint, secret="dummy"):
    return {"key": "dummy", "secret": secret, "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}


@pytest.fixture(autouse=True)
def no_look_ups(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def moto():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", MOTO], **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture
def bucket(moto):
    import s3fs

    name = uuid.uuid4().hex
    system = s3fs.S3FileSystem(**s3_options(moto))
    system.call_s3("create_bucket", Bucket=name)
    return Bucket(f"s3://{name}", s3_options(moto), system)
