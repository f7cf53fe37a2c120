"""Stops a backend inside the library, so that a fault can hit a moment that lasts microseconds."""

import subprocess


def can_trace():
    """Whether gdb may attach to a process that it did not start."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        command = ["gdb", "--batch", "--nx", "--readnever", f"--pid={process.pid}"]
        return subprocess.run(command, capture_output=True).returncode == 0


class Breakpoint:
    """`with Breakpoint(...) as point` arms it. The function must be called from another source file,
    or the compiler may inline it."""

    def __init__(self, connection, function, *, skip=0, instructions=0, on_return=False):
        self._function = function
        self._commands = [
            "set auto-solib-add off",
            f"attach {connection.pid}",
            "sharedlibrary advisory_ingest",
            "handle all nostop noprint pass",
            f"break advisory_ingest::{function}",
            f"ignore 1 {skip}",
            "shell echo @armed",
            "continue",
            "delete",
            "finish" if on_return else f"nexti {instructions}",
            "info symbol $pc",
            "shell echo @stopped; read -r line",
        ]

    def __enter__(self):
        self._gdb = subprocess.Popen(
            ["gdb", "--batch", "--nx", "--readnever", *(f"--ex={line}" for line in self._commands)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        output = self._read_until("@armed")
        assert "Breakpoint 1 at" in output, output
        return self

    def __exit__(self, *_):
        self._gdb.kill()
        self._gdb.communicate()

    def release(self):
        """Lets the backend go on, if it is alive."""
        self._gdb.stdin.write("\n")
        self._gdb.stdin.flush()
        self._gdb.wait()

    def wait(self):
        """Whether the backend is still in the function, after the further instructions."""
        output = self._read_until("@stopped")
        assert "Breakpoint 1, " in output or "Breakpoint 1." in output, output
        return self._function in output.splitlines()[-1]

    def _read_until(self, mark):
        output = ""
        while (line := self._gdb.stdout.readline()) and line.strip() != mark:
            output += line
        return output
