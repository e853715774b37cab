"""moto's S3 server as a process on loopback: python -m tests.harness.store PORT

Listings have at most 20 keys to a page.
"""

import io
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def running_store():
    """Yields the process, and the variables by which clients find it and its bucket `runs`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    server = subprocess.Popen([sys.executable, "-m", __name__, str(port)], cwd=Path(__file__).parents[2])
    try:
        while True:
            assert server.poll() is None, "the store did not start"
            with suppress(OSError):
                _DIRECT.open(urllib.request.Request(f"{address}/runs", method="PUT"))
                break
            time.sleep(0.1)
        yield server, _variables(address)
    finally:
        server.kill()
        server.wait()


@contextmanager
def running_minio(folder):
    """Like `running_store`, with a real S3 server. Run it in a closed network, where it cannot look for updates."""
    if not shutil.which("minio"):
        sys.exit("this needs MinIO on the PATH: micromamba create -p DIR -c conda-forge minio-server")
    Path(folder, "runs").mkdir(parents=True)
    own = {"MINIO_ROOT_USER": "test-key", "MINIO_ROOT_PASSWORD": "test-secret", "MINIO_UPDATE": "off"}
    command = ["minio", "server", "--quiet", "--address=127.0.0.1:9000", str(folder)]
    server = subprocess.Popen(command, env=os.environ | own | {"MINIO_BROWSER": "off"}, stdout=subprocess.DEVNULL)
    try:
        while True:
            assert server.poll() is None, "MinIO did not start"
            with suppress(OSError):
                _DIRECT.open("http://127.0.0.1:9000/minio/health/cluster")
                break
            time.sleep(0.1)
        yield server, _variables("http://127.0.0.1:9000")
    finally:
        server.kill()
        server.wait()


def in_a_closed_network():
    """Runs this program again in a network namespace of its own, which has only loopback. It needs root."""
    if not os.environ.get("IN_A_CLOSED_NETWORK"):
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {"IN_A_CLOSED_NETWORK": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def _variables(address):
    keys = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_DEFAULT_REGION": "us-east-1"}
    return keys | {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}


def main(port):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import run_simple

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store, one_at_a_time = create_backend_app("s3"), threading.Lock()

    def serve(request, respond):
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
    main(int(sys.argv[1]))
