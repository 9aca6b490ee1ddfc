"""Trains with DDP, and stalls after step 3 in each of the ways that its arguments name, on the last rank.

Threads log and send heartbeats throughout. A healthy stall lasts for PAUSE seconds.
"""

import hashlib
import http.server
import os
import pdb
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

PAUSE = 14
SERVER = ("127.0.0.1", 8099)
URL = "http://{}:{}".format(*SERVER)


class Server(http.server.BaseHTTPRequestHandler):
    """Runs in a sidecar."""

    def do_GET(self):
        time.sleep(PAUSE if self.path == "/slow" else 0)
        self.send_response(200)
        self.end_headers()
        for _ in range(PAUSE if self.path == "/trickle" else 0):
            self.wfile.write(b"x")
            time.sleep(1)

    def do_PUT(self):
        time.sleep(PAUSE)
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


def repeat(work):
    end = time.monotonic() + PAUSE
    while time.monotonic() < end:
        work()


def fetch(path, **options):
    urllib.request.urlopen(urllib.request.Request(URL + path, **options)).read()


def in_thread(work):
    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()


def ask(timeout=None):
    with socket.create_connection(SERVER, timeout) as server:
        server.sendall(b"GET /slow HTTP/1.0\r\n\r\n")
        server.recv(99)


def append(path, size=99):
    with open(path, "ab") as file:
        file.write(b"x" * size)
    time.sleep(0.3)


def join(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def serve():
    server = http.server.HTTPServer(("127.0.0.1", 0), Server)
    threading.Timer(PAUSE, server.shutdown).start()
    server.serve_forever()


def call_into_c():
    began = time.process_time()
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 100_000)
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", int(100_000 * PAUSE / 2 / (time.process_time() - began)))


def debug():
    typed, keyboard = os.pipe()
    threading.Timer(PAUSE, os.write, [keyboard, b"continue\n"]).start()
    debugger = pdb.Pdb(stdin=os.fdopen(typed), stdout=sys.stdout)
    debugger.use_rawinput = False
    debugger.set_trace()
    time.sleep(0)


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def mismatched():
    dist.broadcast(torch.ones(9), 0)


def exception():
    threading.Thread(target=threading.Event().wait).start()
    raise KeyError("lr")


def stuck_loader():
    threading.Event().wait()


class Batch(torch.utils.data.Dataset):
    def __init__(self, work):
        self.work = work

    def __len__(self):
        return 1

    def __getitem__(self, _):
        self.work()
        return 0


def load(work):
    list(torch.utils.data.DataLoader(Batch(work), num_workers=1))


STALLS = {
    "deadlock": deadlock,
    "stuck_loader": lambda: load(stuck_loader),
    "stopped": stopped,
    "mismatched": mismatched,
    "exception": exception,
    "evaluation": lambda: repeat(lambda: torch.ones(99, 99) @ torch.ones(99, 99)),
    "save": lambda: repeat(lambda: append("/tmp/checkpoint")),
    "upload": lambda: fetch("/", data=b"x" * 9_000_000, method="PUT"),
    "download": lambda: fetch("/trickle"),
    "download-in-thread": lambda: in_thread(lambda: fetch("/trickle")),
    "compile": lambda: os.system(f"timeout {PAUSE} sh -c 'while :; do /bin/true; done'"),
    "call-into-c": call_into_c,
    "child-computes": lambda: subprocess.run(["timeout", str(PAUSE), "sh", "-c", "while :; do :; done"]),
    "child-writes": lambda: os.system(f"for i in $(seq {PAUSE}); do date >>/tmp/log; sleep 1; done"),
    "child-asks": lambda: subprocess.run(["wget", "-qO", "/dev/null", URL + "/slow"]),
    "loader-reads": lambda: load(lambda: repeat(lambda: append("/tmp/shard"))),
    "loader-asks": lambda: load(ask),
    "slow-answer": lambda: fetch("/slow"),
    "slow-socket": lambda: ask(timeout=600),
    "socket-in-thread": lambda: in_thread(ask),
    "debugger": debug,
    "save-in-thread": lambda: join(lambda: repeat(lambda: append("/tmp/checkpoint", 2000))),
    "notebook-server": serve,
    "polling": lambda: repeat(lambda: (fetch("/job"), time.sleep(1))),
    "lingering": lambda: threading.Thread(target=threading.Event().wait).start(),
}


def chatter():
    while True:
        print("still alive")
        fetch("/heartbeat")
        time.sleep(0.5)


def main():
    dist.init_process_group("gloo")
    threading.Thread(target=chatter, daemon=True).start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    for step in range(1, 4):
        model(torch.ones(2)).sum().backward()
        print(f"step {step} loss 0.5")
    # No step comes between the stalls, so that none teaches muster to be patient with the next.
    for stall in sys.argv[1:]:
        if dist.get_rank() == dist.get_world_size() - 1:
            STALLS[stall]()
            print(f"survived {stall}")
        dist.barrier()
    dist.destroy_process_group()


if sys.argv[1] == "serve":
    http.server.ThreadingHTTPServer(SERVER, Server).serve_forever()
main()
