"""Hands this process's import path to children that run the same interpreter."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

_PROBE = "import json, sys; print(); print(json.dumps(sys.path))"


def passed_on(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a child needs beside `env` to import what this process can.

    Bazel's Python rules extend `sys.path` in ways that a child does not repeat. Only the entries
    that it would lack are passed, since PYTHONPATH also reaches other interpreters below it.
    """
    probe = [sys.executable, "-P", "-c", _PROBE]
    output = subprocess.check_output(probe, env=env, stdin=subprocess.DEVNULL)
    known = json.loads(output.splitlines()[-1])
    if not sys.flags.safe_path:  # A child has its own script's folder in place of this one's.
        known.append(os.path.dirname(os.path.realpath(sys.argv[0])))
    missing = [path for path in map(os.path.abspath, sys.path) if path not in known]
    if not missing:
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), *missing]))}
