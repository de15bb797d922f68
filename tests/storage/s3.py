"""A SeaweedFS S3 server on 127.0.0.1."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pyarrow.fs as pafs

from tests.helpers import ROOT

WEED = shutil.which("weed", path=ROOT / ".venv" / "seaweedfs" / "bin") or shutil.which("weed")
KEY, SECRET = "TESTACCESSKEY", "test/secret+value"
LIMITED = "LIMITEDKEY"
"""A key for one prefix."""


class Server:
    def __init__(self, folder):
        names = [
            f"{role}.port{kind}"
            for role in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            ports = {name: one.getsockname()[1] for name, one in zip(names, sockets, strict=True)}
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        user["actions"] = ["Admin", "Read", "Write", "List"]
        limited = {"name": "limited", "credentials": [{"accessKey": LIMITED, "secretKey": SECRET}]}
        limited["actions"] = [
            "Read:bucket/teams/ours/*",
            "Write:bucket/teams/ours/*",
            "List:bucket",
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": [user, limited]}))
        self._folder, self._endpoint = folder, f"127.0.0.1:{ports['s3.port']}"
        self._command = [
            *(WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.client = pafs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            scheme="http",
            endpoint_override=self._endpoint,
            allow_bucket_creation=True,
        )

    def start(self):
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError):
                self.client.create_dir("bucket")
                with self.client.open_output_stream("bucket/ready") as file:
                    file.write(b"yes")
                if self.read("ready") == b"yes":
                    return
            time.sleep(0.2)
        self.kill()
        raise RuntimeError((self._folder / "log").read_text()[-3000:])

    def kill(self):
        self._process.kill()
        self._process.wait()

    def uri(self, path, secret=SECRET, key=KEY):
        options = f"scheme=http&region=us-east-1&endpoint_override={self._endpoint}"
        return f"s3://{key}:{secret}@bucket/{path}?{options}"

    def list(self, folder):
        """The files below a folder, by their paths in it."""
        selector = pafs.FileSelector(f"bucket/{folder}", allow_not_found=True, recursive=True)
        infos = filter(lambda info: info.is_file, self.client.get_file_info(selector))
        return {info.path.removeprefix(f"bucket/{folder}/"): info for info in infos}

    def read(self, path):
        with self.client.open_input_file(f"bucket/{path}") as file:
            return file.read()

    def contents(self, folder):
        return {name: self.read(f"{folder}/{name}") for name in self.list(folder)}
