"""Starts `opsel serve`, or a backend's own program, for as long as a script needs it."""

import json
import os
import secrets
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# A proxy of the environment's cannot reach this machine's loopback.
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"


@dataclass(frozen=True)
class Server:
    url: str
    key: str

    def open(self, path: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        return urllib.request.urlopen(request, timeout=3600)

    def json(self, path: str, body: object = None) -> Any:
        with self.open(path, body) as response:
            return json.load(response)


@contextmanager
def serve(program: str, model: str, flags: list[str]) -> Iterator[Server]:
    """On a free port of loopback. It must end with exit code 0 at SIGTERM."""
    key = secrets.token_hex(16)
    command = [program, "serve", model, "--port", "0", "--json", *flags]
    environment = {**os.environ, "OPSEL_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout is not None
            ready = json.loads(process.stdout.readline() or "{}")
            if "url" not in ready:
                sys.exit(f"{program} did not start")
            yield Server(ready["url"], key)
        finally:
            process.terminate()
    if process.returncode != 0:
        sys.exit(f"{program} exited with {process.returncode}")
