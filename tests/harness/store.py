"""moto's S3 server as a process on loopback: python -m tests.harness.store PORT [FILE]

While FILE exists, a third of the requests are answered 503. Listings have at most 20 keys to a page.
"""

import io
import logging
import random
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def running_store(flaky=""):
    """Yields the process, and the variables by which clients find it and its bucket `runs`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    server = subprocess.Popen([sys.executable, "-m", __name__, str(port), str(flaky)], cwd=Path(__file__).parents[2])
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            assert server.poll() is None, "the store did not start"
            with suppress(OSError):
                direct.open(urllib.request.Request(f"{address}/runs", method="PUT"))
                break
            time.sleep(0.1)
        keys = {
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        yield server, keys | {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
    finally:
        server.kill()
        server.wait()


def main(port, flaky):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import run_simple

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store, luck, one_at_a_time = create_backend_app("s3"), random.Random(0), threading.Lock()

    def serve(request, respond):
        if flaky and Path(flaky).exists() and luck.random() < 1 / 3:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []
        if "list-type" in request["QUERY_STRING"]:
            request["QUERY_STRING"] += "&max-keys=20"
        # Read first, so that a frozen client holds up no other. S3's conditional writes are atomic, and moto's are not.
        if length := int(request.get("CONTENT_LENGTH") or 0):
            if len(body := request["wsgi.input"].read(length)) < length:
                respond("400 Bad Request", [("Content-Length", "0")])
                return []
            request["wsgi.input"] = io.BytesIO(body)
        with one_at_a_time:
            return list(store(request, respond))

    run_simple("127.0.0.1", port, serve, threaded=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
