"""One address in front of the tests' servers, so that a browser can see one stop, stall or come back as another."""

import socket
import socketserver
import threading
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.flowing = threading.Event()  # while it is clear, the server's answers are held back
        self._server = None
        self._sockets = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def lead_to(self, server):
        """Cuts every connection. With None, new ones are cut too."""
        self._server = server
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)
        self.flowing.set()

    def finish_request(self, client, _):
        if self._server is None:
            return
        with socket.create_connection(("127.0.0.1", self._server.port)) as upstream:
            self._sockets += [client, upstream]
            threading.Thread(target=self._copy, args=[client, upstream], daemon=True).start()
            self._copy(upstream, client, self.flowing)

    def _copy(self, source, target, gate=None):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if gate and b"event-stream" in data:
                    gate.wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
