"""A rank that only meets the others, notes when, and exits as a collective would when one of them is lost."""

import os
import select
import signal
import socket
import sys
import time

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PORT = 29500
NOTES = sys.argv[1]


def note(event: str) -> None:
    with open(NOTES, "a") as notes:
        notes.write(f"{event} {time.time()}\n")


def lead() -> list[socket.socket]:
    with socket.create_server(("", PORT)) as server:
        peers = [server.accept()[0] for _ in range(WORLD - 1)]
    for peer in peers:
        peer.sendall(b".")
    note("met")
    return peers


def follow() -> list[socket.socket]:
    while True:
        try:
            leader = socket.create_connection((os.environ["MASTER_ADDR"], PORT), 1)
            leader.settimeout(None)
            if leader.recv(1):
                return [leader]
        except OSError:
            time.sleep(0.02)


def stop(*_: object) -> None:
    note("stopped")
    os._exit(143)


signal.signal(signal.SIGTERM, stop)
links = follow() if RANK else lead()
while not select.select(links, [], [], 0.1)[0]:
    if RANK == WORLD - 1 and os.path.exists(f"{NOTES}.crash"):
        os.remove(f"{NOTES}.crash")
        note("crashed")
        break
os._exit(1)
