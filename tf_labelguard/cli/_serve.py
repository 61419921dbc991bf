"""`labelguard serve`: try an export with no Docker."""

import argparse
import logging
import signal
import threading
from urllib.parse import quote

from tf_labelguard.cli._arguments import Commands, quiet_tensorflow, within


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve an export locally",
        description="Answer TF Serving's Predict, metadata and status calls. For production, use TF Serving.",
    )
    add, port = parser.add_argument, within(int, 0, 65535)
    add("folder", metavar="DIR", help="holds numbered versions; the newest two are served")
    add("--name", help="the model's name in requests (default: the folder's)")
    add("--port", metavar="N", type=port, default=8500, help="gRPC (default: 8500)")
    add("--rest-port", metavar="N", type=port, default=8501, help="default: 8501")
    add("--host", default="127.0.0.1", help="default: loopback; there is no TLS or authentication")
    add("--max-request-mb", metavar="N", type=within(int, 1, 2047), default=64, help="default: 64")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    quiet_tensorflow()
    from tf_labelguard.serving import Server
    from tf_labelguard.serving._server import address

    log = logging.getLogger("tf_labelguard.serving")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate, stop = False, threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    options = {name: getattr(arguments, name) for name in ("name", "port", "rest_port", "host")}
    with Server(arguments.folder, max_request_bytes=arguments.max_request_mb * 2**20, **options) as server:
        rest = f"http://{address(arguments.host, server.rest_port)}/v1/models/{quote(server.name, safe='')}"
        print(f"gRPC on {address(arguments.host, server.port)}, REST on {rest}", flush=True)
        stop.wait()
