"""An S3 server on loopback, and a proxy in front of it that adds latency and faults."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

DUMMY_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "NO_PROXY": "127.0.0.1",
}
_UNAVAILABLE = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def serving(command: list[str], port: int) -> Iterator[int]:
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            for _ in range(600):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} ended:\n{log.read().decode()[-2000:]}")
                time.sleep(0.1)
            yield port
        finally:
            server.kill()
            server.wait()


def moto():
    port = free_port()
    return serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port)


class Proxy:
    """Holds each read request for `latency` seconds, and answers the next `faults` with a 503."""

    def __init__(self, upstream: int, latency: float = 0.0, port: int = 0) -> None:
        self.upstream, self.latency, self.faults, self.requests = upstream, latency, 0, 0
        self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    async def _pipe(self, reader, writer, client=None) -> None:
        with suppress(OSError):
            while data := await reader.read(2**18):
                if client and data.startswith((b"GET ", b"HEAD ")):
                    self.requests += 1
                    await asyncio.sleep(self.latency)
                    if self.faults:
                        self.faults -= 1
                        client.write(_UNAVAILABLE)
                        break
                writer.write(data)
                await writer.drain()
        writer.close()

    async def _connect(self, reader, writer) -> None:
        back, forth = await asyncio.open_connection("127.0.0.1", self.upstream)
        await asyncio.gather(self._pipe(reader, forth, writer), self._pipe(back, writer))

    async def serve(self) -> None:
        async with await asyncio.start_server(self._connect, sock=self._listener) as server:
            await server.serve_forever()

    def in_thread(self) -> "Proxy":
        threading.Thread(target=asyncio.run, args=(self.serve(),), daemon=True).start()
        return self


def proxy(upstream: int, latency: float):
    """A proxy in a process of its own."""
    port = free_port()
    return serving([sys.executable, __file__, str(upstream), str(latency), str(port)], port)


if __name__ == "__main__":
    asyncio.run(Proxy(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])).serve())
