"""Joins a job, and leaves it when the process ends, in whichever way it ends."""

import atexit
import contextlib
import faulthandler
import functools
import hashlib
import json
import os
import signal
import sys
import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NoReturn

import jax

from xla_py import versions
from xla_py.cluster import chief_watchdog, network, runtime, tls, watchdog, worker_watchdog
from xla_py.cluster import job as job_lib
from xla_py.cluster.progress import RUNNING, HostOperation, Progress
from xla_py.cluster.store import Store

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def join_alone(timeout_seconds: float) -> job_lib.Job:
    """Makes this process a job of one worker. It opens no socket and starts no backend."""
    runtime.check_not_distributed()
    job = job_lib.Job()
    job.timeout_seconds = timeout_seconds
    job_lib.set_current(job)
    return job


def join(
    addresses: Sequence[str],
    worker_id: int,
    *,
    job_id: str,
    timeout_seconds: float,
    host: str | None = None,
) -> job_lib.Job:
    """Waits for every worker, then starts JAX's backends on all of them.

    Args:
      addresses: each worker's host:port. The first is the chief's, the only port that is used.
      worker_id: this worker's place in that list.
      job_id: tells this job from another with the same addresses.
      timeout_seconds: how long any worker may hold up the others, from start-up on.
      host: this worker's host, if it is not the one in `addresses`.
    """
    versions.check()
    runtime.check_not_distributed()
    runtime.check_not_started()
    progress = Progress(job_lib.check_timeout(timeout_seconds))
    progress.operations[1], progress.number = HostOperation("start-up"), 1
    progress.result = RUNNING
    pairs = [network.split_address(address) for address in addresses]
    hosts, (chief_host, chief_port) = [name for name, _ in pairs], pairs[0]
    host = host or hosts[worker_id]
    if host == network.UNKNOWN_HOST and network.means_this_host(chief_host, timeout_seconds):
        host = chief_host
    own = network.own_address(host, hosts, timeout_seconds)
    identity = hashlib.sha256(json.dumps([job_id, pairs]).encode()).hexdigest()
    security = tls.from_jax_config(is_chief=worker_id == 0)
    common = (progress, worker_id, addresses, identity, security)

    with contextlib.ExitStack() as stack:
        dog: watchdog.Watchdog
        if worker_id == 0:
            listener = network.listen(own, chief_port)
            port = stack.enter_context(network.bind(own)).getsockname()[1]
            dog = chief_watchdog.ChiefWatchdog(*common, listener=listener, service_port=port)
        else:
            chief = (own if chief_host == host else chief_host, chief_port)
            dog = worker_watchdog.WorkerWatchdog(*common, chief=chief)
        dog.start()
        service = dog.formed.result()
        try:
            name = None
            if security is not None and not security.uri_prefix:
                name = chief_host if service[0] in network.resolve(chief_host) else service[0]
            xla = runtime.Runtime(service, name, own, worker_id, len(addresses), timeout_seconds)
            jax.devices()  # The workers swap their lists of devices, so all must ask at once.
            store = Store(xla.client, worker_id, len(addresses))
            job = job_lib.Job(worker_id, len(addresses), progress, store)
            _excuse_compiling(progress)
            if jax.default_backend() == "cpu":
                operation = job_lib.Operation("start-up: connect the devices")
                with runtime.without_gloo_greeting():
                    job.run(operation, *runtime.first_collective()).block_until_ready()
            progress.result = None
        except BaseException as error:  # Half a runtime cannot be used or shut down.
            job_lib.await_diagnosis(error)
            dog.fail(f"worker {worker_id} failed at start-up: {job_lib.summarize(error)}")

    _watch_exits(job, progress, dog, xla)
    job_lib.set_current(job)
    return job


def _excuse_compiling(progress: Progress) -> None:
    """Counts every XLA compilation as busy time, that of the user's own `jax.jit` too."""

    def began(event: str, value: float, **_: object) -> None:
        if event == _COMPILE_EVENT:
            progress.begin("compiling")

    def ended(event: str, duration_secs: float, **_: object) -> None:
        if event == _COMPILE_EVENT and "compiling" in progress.busy:
            progress.end("compiling")

    jax.monitoring.register_scalar_listener(began)
    jax.monitoring.register_event_duration_secs_listener(ended)


def _watch_exits(
    job: job_lib.Job, progress: Progress, dog: watchdog.Watchdog, xla: runtime.Runtime
) -> None:
    pid, print_exception = os.getpid(), sys.excepthook
    leave = sys.exit

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != pid or hasattr(sys, "ps1"):  # A forked child, or a prompt.
            return print_exception(kind, error, trace)
        job_lib.await_diagnosis(error)
        try:
            print_exception(kind, error, trace)
        finally:
            summary = job_lib.summarize(error)
            dog.fail(f"worker {job.worker_id} raised an exception at step {job.step}: {summary}")

    @functools.wraps(leave)
    def noting_status(status: Any = None, /) -> NoReturn:
        """Python does not tell an exit handler the status."""
        if threading.current_thread() is threading.main_thread():
            progress.exit_status = (
                int(status) if isinstance(status, int) else int(status is not None)
            )
        leave(status)

    def on_exit() -> None:
        if os.getpid() != pid:
            return
        # Set only if another library has replaced the hook above.
        error = getattr(sys, "last_value", None)
        progress.error = job_lib.summarize(error) if error else ""
        progress.comparing = progress.exiting = True
        dog.report_now()
        job.close_channels()
        try:
            job.compare_at_exit()
            progress.comparing = False
            dog.report_now()
            dog.released.wait()
        except job_lib.DisagreementError as disagreement:
            dog.fail(str(disagreement))
        except BaseException as interrupt:
            job_lib.await_diagnosis(interrupt)
            dog.fail(f"worker {job.worker_id} was interrupted while it exited: {interrupt!r}")
        xla.disconnect()
        dog.close()
        xla.stop_service()

    sys.excepthook, sys.exit = on_exception, noting_status
    atexit.register(on_exit)  # Runs before JAX's own handler, which was registered earlier.
    # Prints the stacks of a worker that is too stuck to run Python. By default it is ignored.
    faulthandler.register(signal.SIGURG, file=2)
