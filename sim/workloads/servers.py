"""Servers under load from a thread of the caller, which ends each by its pid once it has had its CPU time."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Callable

import psutil

from hwmon.errors import HostError
from hwmon.sim.workloads import inputs
from hwmon.sim.workloads.job import Job

_LOOPBACK = "127.0.0.1"
_PID_FILE = "server.pid"
_PATIENCE = 30  # seconds for one batch of requests


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


class _Load:
    """Sends batches of pipelined requests, a connection for each, so that the client costs little."""

    def __init__(self, job: Job, port: int, batch: Callable[[], bytes]) -> None:
        self._job, self._port, self._batches = job, port, [batch() for _ in range(16)]
        self._stopped, self._failure = threading.Event(), ""
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        job.cleanup.callback(self._stop)

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        if self._failure:
            raise HostError(f"the load on port {self._port} failed: {self._failure}")

    def _server(self) -> psutil.Process | None:
        """Only a process that runs in the job's folder and listens on its port is ours to load and to end."""
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            server = psutil.Process(int((self._job.folder / _PID_FILE).read_text()))
            listens = any(
                connection.laddr == (_LOOPBACK, self._port) for connection in server.net_connections()
            )
            if listens and self._job.folder.samefile(server.cwd()):
                return server
        return None

    def _run(self) -> None:
        while not (server := self._server()):
            if self._stopped.wait(0.01):
                return
        try:
            while not self._stopped.is_set() and sum(server.cpu_times()[:2]) < self._job.seconds:
                self._send(self._batches[self._job.between(0, len(self._batches) - 1)])
        except ConnectionError, psutil.NoSuchProcess:
            pass  # someone else ended it, and its exit status tells them how
        except OSError as error:
            self._failure = str(error)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.terminate()

    def _send(self, requests: bytes) -> None:
        with socket.create_connection((_LOOPBACK, self._port), _PATIENCE) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1 << 18)  # wake up seldom
            connection.sendall(requests)
            while connection.recv(1 << 20):
                pass


def nginx(job: Job) -> list[str]:
    port, largest = _free_port(), job.between(2000, 30_000)
    (job.folder / "html").mkdir()
    content = inputs.text(job.random, 100_000)
    pages = [
        f"{word}-{number}.html" for number, word in enumerate(inputs.words(job.random, job.between(10, 80)))
    ]
    for page in pages:
        job.write(f"html/{page}", content[job.between(0, 50_000) :][: job.between(100, largest)])
    temporary = "".join(
        f"{use}_temp_path temp;" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    options = job.option("sendfile on;", "gzip on;", "open_file_cache max=100;")
    job.write(
        "nginx.conf",
        f"daemon off; master_process off; pid {_PID_FILE}; events {{}}\n"
        f"http {{ {temporary} {options} access_log access.log combined buffer=32k; log_not_found off;\n"
        f"server {{ listen {_LOOPBACK}:{port}; root html; }} }}\n",
    )
    mix = job.random.dirichlet([8, 2, 1])

    def batch() -> bytes:
        kinds = job.random.choice(["GET /", "HEAD /", "GET /missing/"], job.between(100, 400), p=mix)
        lines = [f"{kind}{pages[job.between(0, len(pages) - 1)]} HTTP/1.1\r\n" for kind in kinds]
        requests = "\r\n".join(f"{line}Host: localhost\r\nAccept-Encoding: gzip\r\n" for line in lines)
        return f"{requests}Connection: close\r\n\r\n".encode()

    _Load(job, port, batch)
    return ["nginx", "-e", "stderr", "-p", str(job.folder), "-c", "nginx.conf"]


def redis(job: Job) -> list[str]:
    port, password = _free_port(), secrets.token_hex()  # other users of this host can reach its loopback too
    settings = f'bind {_LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\npidfile {_PID_FILE}\n'
    commands = (
        "SET s:{0} {1}{2}",
        "GET s:{0}",
        "INCRBY n:{0} {2}",
        "HSET h:{3} {0} {1}",
        "ZADD z:{3} {2} {0}",
        "ZRANGE z:{3} 0 9",
        "SADD t:{3} {1}",
        "LPUSH l:{3} {1}\r\nLTRIM l:{3} 0 99",
    )
    mix, collections = job.random.dirichlet([2] * len(commands)), job.between(4, 200)

    def batch() -> bytes:
        count = job.between(1000, 2000)
        drawn, numbers = inputs.words(job.random, 2 * count), job.random.integers(10_000, size=count).tolist()
        rows = zip(
            job.random.choice(commands, count, p=mix), drawn[:count], drawn[count:], numbers, strict=True
        )
        lines = [command.format(key, value, n, n % collections) for command, key, value, n in rows]
        return "\r\n".join([f"AUTH {password}", *lines, "QUIT", ""]).encode()

    _Load(job, port, batch)
    return ["redis-server", "./" + job.write("redis.conf", settings)]
