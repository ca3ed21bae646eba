"""A real S3 server on loopback, and a proxy in front of it that can be cut."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from outlast.system.ports import free_ports

WEED = Path(os.environ.get("OUTLAST_TEST_WEED") or Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed")
KEYS = {"AWS_ACCESS_KEY_ID": "outlast-tests", "AWS_SECRET_ACCESS_KEY": "only-for-loopback", "AWS_REGION": "us-east-1"}


def weed_command(folder, address, ports):
    credentials = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "tests", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    command = [WEED, "server", f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false"]
    command += ["-s3", "-s3.port.iceberg=0", f"-s3.config={folder}/keys.json", "-volume.max=100"]
    return [*command, "-master.volumeSizeLimitMB=256", *(f"-{name}={port}" for name, port in ports.items())]


@contextmanager
def seaweedfs(folder):
    """Yields the port of an S3 server with the bucket `runs`."""
    from obstore import put
    from obstore.store import S3Store

    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = weed_command(folder, "127.0.0.1", ports)
    with (folder / "weed.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        options = {"access_key_id": KEYS["AWS_ACCESS_KEY_ID"], "secret_access_key": KEYS["AWS_SECRET_ACCESS_KEY"]}
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        bucket = S3Store("runs", endpoint=endpoint, region="us-east-1", client_options={"allow_http": True}, **options)
        for tries_left in range(120, -1, -1):
            try:
                put(bucket, "ready", b"the first write makes the bucket")
                break
            except Exception:
                assert tries_left and server.poll() is None, (folder / "weed.log").read_text()[-2000:]
                time.sleep(0.5)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


class Proxy:
    """While `down` is set, it drops every connection."""

    def __init__(self, port):
        self.down = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for source, target in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(source, target), daemon=True).start()

    def _copy(self, source, target):
        with source, suppress(OSError):
            while (data := source.recv(1 << 20)) and not self.down.is_set():
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
