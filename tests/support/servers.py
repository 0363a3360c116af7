"""Small loopback servers that stand in for a photo host or a faulty network."""

import socket
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx

# Creating a client loads the certificate store, which takes longer than a forwarded request.
_forwarding_client = httpx.Client(timeout=100, headers={"Connection": "close"})


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_http_server(handler, ssl_context=None):
    """Yield a server with `url` and `requests`.

    `handler(request)` returns (status, headers, body), where the body is bytes or chunks of them.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            server.requests.append(self)
            status, headers, body = handler(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in [body] if isinstance(body, bytes) else body:
                    self.wfile.write(chunk)

        do_GET = do_HEAD = do_POST = do_PATCH = do_DELETE = handle_request  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        scheme = "https" if ssl_context else "http"
        server.requests, server.url = [], f"{scheme}://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def forward_request(request, url):
    """Send a request of `run_http_server` on to `url`, and return the handler's result."""
    _forwarding_client.cookies.clear()
    response = _forwarding_client.request(
        request.command,
        url + request.path,
        headers=_select_headers(request.headers, "authorization", "content-type"),
        content=request.body,
    )
    headers = _select_headers(response.headers, "content-type", "location")
    return response.status_code, headers, response.content


def _select_headers(headers, *names):
    return {name: headers[name] for name in names if headers.get(name)}
