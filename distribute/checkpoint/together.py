"""Work that succeeds on every worker or raises on every worker."""

import functools
import json
from collections.abc import Callable
from typing import Any

from distribute.checkpoint.manifest import DamagedCheckpointError
from xla_py.cluster.job import Job

Exchange = Callable[[bytes], list[bytes]]

_KINDS = (DamagedCheckpointError, OSError, ValueError, TypeError, ImportError, RuntimeError)


def run(exchange: Exchange, work: Callable[[], Any]) -> list[Any]:
    """Every worker's JSON result of `work`. If any raised, the first one's error is raised."""
    own = None
    try:
        payload = json.dumps({"result": work()})
    except Exception as error:
        own = error
        kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
        payload = json.dumps({"kind": kind, "error": str(error) or repr(error)})
    parts = exchange(payload.encode())
    reports = list(map(json.loads, parts))
    for worker, report in enumerate(reports):
        if own and parts[worker] == payload.encode():
            raise own
        if "error" in report:
            raise _KINDS[report["kind"]](f"{report['error']} (on worker {worker})") from own
    return [report["result"] for report in reports]


def in_job(job: Job, what: str, work: Callable[[], Any]) -> list[Any]:
    """The same from the main thread. The work has the job's longer limits."""

    def excused() -> Any:
        with job.busy(what):
            return work()

    return run(functools.partial(job.exchange, what), excused)


def on_chief(job: Job, what: str, work: Callable[[], Any]) -> Any:
    return in_job(job, what, work if job.worker_id == 0 else lambda: None)[0]
