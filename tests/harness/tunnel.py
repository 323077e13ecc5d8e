"""A port forward on loopback, as `ssh -L` makes one, that a test can break and mend."""

import contextlib
import socket
import threading

from elastic_mpi.transport.scheduler_file import host_and_port


class Tunnel:
    def __init__(self, address):
        self._target, self._port = host_and_port(address), 0
        self._sockets = []
        self.open()
        self.address = f"{address.rpartition(':')[0]}:{self._port}"

    def open(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port, self._swallows = listener.getsockname()[1], threading.Event()
        self._listener = listener
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def swallow(self):
        """Its connections stay open and carry nothing more. New ones work."""
        self._swallows.set()
        self._swallows = threading.Event()

    def close(self):
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self._sockets.clear()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(self._target)
                self._sockets += near, far
                for ends in ((near, far), (far, near)):
                    threading.Thread(
                        target=_pipe, args=(*ends, self._swallows), daemon=True
                    ).start()


def _pipe(source, sink, swallows):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            if not swallows.is_set():
                sink.sendall(data)
        if not swallows.is_set():
            sink.shutdown(socket.SHUT_RDWR)
