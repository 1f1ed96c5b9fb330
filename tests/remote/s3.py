"""A real S3 server, MinIO, on the loopback, behind a relay that can slow it down or strike in mid-upload."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import threading
import time
import urllib.request

import pytest
import s3fs

from tests.ranks import free_port

KEY_ID, SECRET = "AKIATESTKEYID", "a-secret-for-the-tests"
BUCKET = "runs"


def require(condition, reason):
    """CI must have what the tests need. Elsewhere they are skipped."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class Relay:
    """Passes TCP on to a port. What goes up shares `bytes_per_second`, and `on_upload` sees each piece first."""

    def __init__(self, target):
        self.bytes_per_second = self.on_upload = None
        self.port, self._target, self._free_at = free_port(), target, 0.0
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", self.port)
        )
        self._connections = set()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _serve(self, reader, writer):
        self._connections.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            answers, requests = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(
                self._pass(reader, requests, is_up=True), self._pass(answers, writer, is_up=False)
            )
        self._connections.discard(asyncio.current_task())

    async def _pass(self, reader, writer, *, is_up):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while piece := await reader.read(2**18):
                if is_up and self.on_upload:
                    self.on_upload(piece)
                if is_up and self.bytes_per_second:
                    self._free_at = (
                        max(self._free_at, time.monotonic() - 0.01) + len(piece) / self.bytes_per_second
                    )
                    await asyncio.sleep(self._free_at - time.monotonic())
                writer.write(piece)
                await writer.drain()

    def close(self):
        async def close():
            self._server.close()
            for task in self._connections:
                task.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class S3Server:
    """`env` leads a run to it, through the relay. `fs` goes there directly."""

    def __init__(self, folder):
        self.folder, self._port, self._numbers = folder, free_port(), itertools.count()
        self.start()
        self.relay = Relay(self._port)
        self.fs = s3fs.S3FileSystem(
            key=KEY_ID, secret=SECRET, endpoint_url=f"http://127.0.0.1:{self._port}", use_listings_cache=False
        )
        self.fs.mkdir(BUCKET)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.relay.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def start(self):
        settings = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        self.process = subprocess.Popen(
            [
                "minio",
                "server",
                "--quiet",
                "--certs-dir",
                self.folder / ".certs",
                "--address",
                f"127.0.0.1:{self._port}",
                self.folder / "data",
            ],
            env={**os.environ, **{f"MINIO_{name}": it for name, it in settings.items()}},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        while True:
            assert self.process.poll() is None, "minio has ended"
            with contextlib.suppress(OSError), ask(f"http://127.0.0.1:{self._port}/minio/health/cluster"):
                return
            time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        """It then takes connections, and answers none."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def fill(self):
        """Fills the disk of a server that has a small one of its own."""
        assert os.path.ismount(self.folder)
        with contextlib.suppress(OSError), (self.folder / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def make_room(self):
        (self.folder / "filler").unlink()

    def new_url(self):
        return f"s3://{BUCKET}/run-{next(self._numbers)}"

    def keys(self, url):
        return sorted(path.removeprefix(f"{url.removeprefix('s3://')}/") for path in self.fs.find(url))

    def whole_checkpoints(self, url):
        """Their steps, read from the keys' names alone."""
        keys = self.keys(url)
        manifests = [key.split("/") for key in keys if key.endswith("/checkpoint.json")]
        indexes = [self.fs.cat_file(f"{url}/{key[:-6]}.json") for key in keys if key.endswith(".whole")]
        held = {parts[2] for parts in manifests if any(f'"{parts[2]}"'.encode() in it for it in indexes)}
        return sorted(int(name.removeprefix("checkpoint-")) for name in held)


@contextlib.contextmanager
def s3_server(folder, *, disk_mib=None):
    """With `disk_mib` the server has a disk of that size, which takes root."""
    require(shutil.which("minio"), "needs minio, which `make test` installs if there is micromamba")
    with contextlib.ExitStack() as stack:
        if disk_mib:
            mount = ["mount", "-t", "tmpfs", "-o", f"size={disk_mib}m", "tmpfs", folder]
            require(subprocess.run(mount, capture_output=True).returncode == 0, "needs to mount a small disk")
            stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        server = S3Server(folder)
        stack.callback(server.stop)
        stack.callback(server.relay.close)
        yield server
