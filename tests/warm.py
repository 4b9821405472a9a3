"""A stand-in for `python` whose programs start with TensorFlow imported, as forks of one waiting process.

A program gets its caller's arguments, environment, folder and standard streams, and the signals that are sent to the
caller. It ends with the caller, and the caller with its exit code. Where no process waits, plain Python runs it.
"""

import atexit
import contextlib
import gc
import hashlib
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

FOLDER = "WARM_PYTHON_DIR"
# A process reads these as it starts, or as it imports TensorFlow, so each setting of them needs a process of its own.
FIXED = (
    "LD_LIBRARY_PATH",
    "PYTHONHASHSEED",
    "DNNL_MAX_CPU_ISA",
    "ONEDNN_MAX_CPU_ISA",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_USE_LEGACY_KERAS",
)
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def address(environment):
    key = hashlib.sha256(ascii([environment.get(name) for name in FIXED]).encode()).hexdigest()[:8]
    return f"{environment[FOLDER]}/{key}"


def executable():
    """The stand-in's path. All processes of a test run share its folder."""
    if FOLDER not in os.environ:
        os.environ[FOLDER] = tempfile.mkdtemp(prefix="warm-")
        atexit.register(shutil.rmtree, os.environ[FOLDER])
        with open(f"{os.environ[FOLDER]}/python", "w") as file:
            file.write(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{__file__}" "$@"\n')
            os.fchmod(file.fileno(), 0o755)
    return f"{os.environ[FOLDER]}/python"


def start(environment):
    """Keeps a process waiting for programs with this environment, unless one does, until this process ends."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address(environment))
        listener.listen()
        words = [sys.executable, "-P", __file__, "--serve", str(listener.fileno())]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
        atexit.register(subprocess.Popen(words, env=environment, **streams).communicate)


def call(words):
    connection = socket.socket(socket.AF_UNIX)
    if words[0] == "-u" or connection.connect_ex(address(os.environ)):  # Ray's own services need no TensorFlow
        os.execv(sys.executable, [sys.executable, *words])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([words, dict(os.environ), os.getcwd()]).encode() + b"\n")
    connection.recv(1)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: connection.send(bytes([number])))
    if (code := int(connection.recv(8))) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def supervise(connection, program):
    ended = os.pidfd_open(program)
    while ended not in select.select([connection, ended], [], [])[0]:
        with contextlib.suppress(ConnectionError):
            os.kill(program, (connection.recv(1) or [signal.SIGKILL])[0])
    with contextlib.suppress(ConnectionError):
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    os._exit(0)


def next_caller(listener):
    """Returns only in a fork. The waiting process ends when its input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
        for module in ("cluster.task", "tools.job"):
            importlib.import_module(f"cifar10_estimator.{module}")
        importlib.import_module("tests.no_exports").install()
        del sys.path[0]
        gc.freeze()
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def serve(listener):
    connection = next_caller(listener)
    streams = socket.recv_fds(connection, 1, 3)[1]
    words, environment, folder = json.loads(connection.makefile().readline())
    connection.send(b".")
    if program := os.fork():
        list(map(os.close, streams))
        supervise(connection, program)
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv, paths = [sys.executable, *words], filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [folder if words[0] in ("-c", "-m") else os.path.dirname(os.path.abspath(words[0])), *paths]
    # So that a cluster's tasks and Ray's actors start, and start again, warm too.
    if {"launch", "ray"} & set(words) or "TF_CONFIG" in environment:
        sys.executable = executable()
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        call(sys.argv[1:])
