"""A TCP relay on loopback that is slow in the way of an ssh tunnel, and that can be cut."""

import math
import socket
import threading
import time
from contextlib import suppress
from queue import Queue

CHUNK = 4096


class Direction:
    """One direction of a relay. Its rate is in bits a second, and may be changed at any time."""

    def __init__(self, rate):
        self.rate, self.carried = rate, 0
        self.corrupt_at = None
        """The index of one byte to corrupt, among all that this direction carries."""


class Relay:
    """A relay that buffers `buffer` bytes in each direction and forwards them at a set rate.

    Nodes connect to `address`. `down` is the direction towards them.
    """

    def __init__(self, server, down=math.inf, up=math.inf, delay=0.0, buffer=4 * 2**20):
        host, _, port = server.rpartition(":")
        self._server, self._delay, self._buffer = (host, int(port)), delay, buffer
        self.down, self.up, self.connections = Direction(down), Direction(up), 0
        self._is_open = threading.Event()
        self._is_open.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _start(self._accept)

    def cut(self):
        """Forward nothing until `restore`, not even that one end has closed."""
        self._is_open.clear()

    def restore(self):
        """Forward again after `cut`."""
        self._is_open.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.restore()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, node):
        try:
            server = socket.create_connection(self._server)
        except OSError:
            node.close()
            return
        self._sockets += node, server
        self.connections += 1
        for source, sink, direction in (server, node, self.down), (node, server, self.up):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            chunks = Queue(self._buffer // CHUNK)
            _start(self._read, source, chunks)
            _start(self._write, chunks, sink, direction)

    def _read(self, source, chunks):
        with suppress(OSError):
            while chunk := source.recv(CHUNK):
                chunks.put((time.monotonic() + self._delay, chunk))
        chunks.put(None)

    def _write(self, chunks, sink, direction):
        free_at = 0
        with suppress(OSError):
            for due, chunk in iter(chunks.get, None):
                free_at = max(free_at, due) + 8 * len(chunk) / direction.rate
                if (wait := free_at - time.monotonic()) > 0:
                    time.sleep(wait)
                if not self._is_open.is_set():
                    self._is_open.wait()
                    free_at = time.monotonic()
                if direction.corrupt_at in range(direction.carried, direction.carried + len(chunk)):
                    chunk = bytearray(chunk)
                    chunk[direction.corrupt_at - direction.carried] ^= 1
                sink.sendall(chunk)
                direction.carried += len(chunk)
        self._is_open.wait()
        # Both ways, as a reset would: what the other direction still holds is lost.
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
