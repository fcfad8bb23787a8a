"""A web server on loopback that has one image, and some routes that misbehave."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        host.paths.append(self.path)
        route, _, query = self.path.partition("?")
        if route == "/stall":
            host.is_closing.wait()
            return
        self.send_response(
            {"/image": 200, "/endless": 200, "/to": 302, "/loop": 307}.get(route, 404)
        )
        self.send_header("Location", unquote(query) or "/loop")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(host.image)
            while route == "/endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *arguments):
        pass


class ImageHost(ThreadingHTTPServer):
    def __init__(self, image):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.image, self.paths, self.is_closing = image, [], threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.is_closing.set()
        self.shutdown()
        self.server_close()
