"""Fork Ray's workers from a process that has done their imports already.

A job starts many workers, and each would spend seconds on the same imports.
Ray runs this file in place of Python. It asks for a fork, and lasts as long as that fork does.
"""

import contextlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback

STREAMS = [0, 1, 2]


def start_server(path):
    """Call it before Ray starts. Returns the `py_executable` of a runtime environment."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    driver_gone, driver_alive = os.pipe()
    sys.stdout.flush()
    if os.fork():
        listener.close()
        os.close(driver_gone)
        return f"{sys.executable} -I -S {__file__} {path}"
    try:
        os.close(driver_alive)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while driver_gone not in select.select([listener, driver_gone], [], [])[0]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    listener.close()
                    become_worker(connection)
    finally:
        os._exit(0)


def become_worker(connection):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)
        _, streams, _, _ = socket.recv_fds(connection, 1, len(STREAMS))
        for stream, number in zip(streams, STREAMS, strict=True):
            os.dup2(stream, number)
            os.close(stream)
        sys.argv, environment, folder = json.loads(connection.makefile().readline())
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        threading.Thread(target=die_with_peer, args=[connection], daemon=True).start()
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def die_with_peer(connection):
    with contextlib.suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


def ask_for_worker(path, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(path):
            # Detached actors restart after their driver, and so the server, has gone.
            os.execv(sys.executable, [sys.executable, *arguments])
        socket.send_fds(connection, [b"."], STREAMS)
        connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        connection.recv(1)


if __name__ == "__main__":
    ask_for_worker(*sys.argv[1:])
