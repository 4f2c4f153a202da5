"""Tells workers where the user's terminal is. Only one that stops imports the debugger."""

import os

# The folder in /proc of the process whose standard input and output are the user's.
VARIABLE = "DISTRIBUTE_TERMINAL"
DEBUGGER = "distribute.cluster.debugger"


def variables() -> dict[str, str]:
    """What makes `breakpoint()` in a worker come to this process's terminal."""
    hook = os.environ.get("PYTHONBREAKPOINT") or f"{DEBUGGER}.set_trace"
    return {VARIABLE: f"/proc/{os.getpid()}", "PYTHONBREAKPOINT": hook}
