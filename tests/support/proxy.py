"""A loopback proxy that breaks connections, so that a loss costs no process start."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """A connection is cut once it has brought `max_bytes` back, or would carry `poison` out."""

    def __init__(self, target):
        self.target = target
        self.mend()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        self.max_bytes, self.poison, self.num_cuts, self.max_cuts = None, None, 0, 1000

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                host, port = self.target.rsplit(":", 1)
                far = socket.create_connection((host, int(port)))
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = (source, sink, source is far)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, is_back):
        num_bytes = 0
        with source, suppress(OSError):
            try:
                while data := source.recv(512 if is_back and self.max_bytes else 1 << 16):
                    is_spent = self.max_bytes and num_bytes >= self.max_bytes
                    is_due = is_spent or (self.poison and self.poison in data)
                    if is_due and self.num_cuts < self.max_cuts:
                        self.num_cuts += 1
                        break
                    num_bytes = num_bytes + len(data) if is_back and self.max_bytes else 0
                    sink.sendall(data)
            finally:
                sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
