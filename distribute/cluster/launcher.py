"""Starts the workers of a job on this host, and watches over them. It imports no JAX."""

import contextlib
import json
import os
import pathlib
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from distribute.cluster import import_path, output, placement, terminal
from distribute.cluster.resolver import JOB_ID_VARIABLE, port_for
from distribute.cluster.workers import Plan, Workers
from xla_py.cluster import network

DEFAULT_PORT = 23456
MAX_WORKERS_PER_HOST = 1024
RESTART_VARIABLE = "DISTRIBUTE_RESTART_COUNT"

# After one worker fails, the others get this long to say why and exit by themselves.
_SELF_EXIT_SECONDS = 1.5
_KILL_AFTER_FAILURE_SECONDS = 3.0
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def launch(
    command: Sequence[str],
    *,
    num_workers: int,
    env: Mapping[str, str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    hosts: Sequence[str] = (),
    host_index: int = 0,
    port: int | None = None,
    job_id: str | None = None,
    max_restarts: int = 0,
    min_workers: int | None = None,
    grace_seconds: float = 30.0,
    pin: bool = True,
) -> int:
    """Runs `command`, with no shell, once for each worker, and returns the job's exit status.

    The status is 0 if every worker's is. Otherwise it is that of the worker that failed, or 128
    plus the number of the signal that ended it.

    Args:
      command: the program and its arguments. If it runs `sys.executable`, the workers can import
        what this process can, and `breakpoint()` in any of them comes to this terminal.
      num_workers: how many workers to start on this host.
      env: the workers' environment, in place of this process's, as in `subprocess`.
      log_dir: a folder that gets a copy of each worker's output, as worker-N.log.
      hosts: every host of the job, the chief's first. Each of them runs a launcher.
      host_index: this host's place in `hosts`.
      port: the chief's port. A job on one host picks a free one; on several it follows from
        `job_id`.
      job_id: the same on all hosts. A job on one host makes up its own.
      max_restarts: how often to start all the workers again after a failure.
      min_workers: if given, each restart has one worker fewer, down to this number.
      grace_seconds: how long workers have, after a signal to stop, before they are killed.
      pin: whether each worker gets cores of its own, when there are enough.
    """
    _check(command, num_workers, hosts, host_index, port, max_restarts, min_workers, grace_seconds)
    base = {"PYTHONUNBUFFERED": "1", **(os.environ if env is None else env)}
    if sys.executable in command:
        base = terminal.variables() | base | import_path.passed_on(base)
    gpus = placement.gpus(base)
    if 0 < len(gpus) < num_workers:
        raise ValueError(
            f"{num_workers} workers need a GPU each, but this host has {len(gpus)}. Start fewer, "
            "or set JAX_PLATFORMS=cpu."
        )
    folder = None if log_dir is None else pathlib.Path(log_dir)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    default_id = base.get("SLURM_JOB_ID", "") if hosts else secrets.token_hex(16)
    job_id = job_id or base.get(JOB_ID_VARIABLE) or default_id
    if hosts and port is None:
        port = port_for(job_id) if job_id else DEFAULT_PORT
    console, restarts = output.Console(), 0
    with _catching_signals() as signals:
        while True:
            base |= {JOB_ID_VARIABLE: job_id, RESTART_VARIABLE: str(restarts)}
            with (
                _addresses(hosts, num_workers, port) as addresses,
                contextlib.closing(Workers(console, folder)) as workers,
            ):
                for slot in range(num_workers):
                    worker_id = host_index * num_workers + slot
                    plan = _plan(base, addresses, worker_id, slot, num_workers, gpus, pin)
                    workers.start(command, plan)
                failures, stopped = _supervise(workers, signals, grace_seconds, console)
            if not failures:
                return 0
            # Workers that only lost a peer exit with 1, so any other status is nearer the cause.
            status = min(failures.values(), key=lambda status: status == 1)
            alike = [str(worker) for worker in sorted(failures) if failures[worker] == status]
            console.say(f"worker{'s' * (len(alike) > 1)} {', '.join(alike)} {_describe(status)}.")
            if stopped or restarts == max_restarts or set(signals) & set(_ENDING_SIGNALS):
                return 128 - status if status < 0 else status
            restarts += 1
            num_workers = max(num_workers - 1, min_workers or num_workers)
            console.say(f"restart {restarts} of {max_restarts}, with {num_workers} worker(s).")


def _check(
    command: Sequence[str],
    num_workers: int,
    hosts: Sequence[str],
    host_index: int,
    port: int | None,
    max_restarts: int,
    min_workers: int | None,
    grace_seconds: float,
) -> None:
    if isinstance(command, str) or not command:
        raise ValueError(f"The command must be a list of words, not {command!r}.")
    for name, value, low, high in [
        ("The number of workers", num_workers, 1, MAX_WORKERS_PER_HOST),
        ("The host index", host_index, 0, max(len(hosts) - 1, 0)),
        ("The port", port, 1, 65536 - num_workers),
        ("The number of restarts", max_restarts, 0, 1_000_000),
        ("The least number of workers", min_workers, 1, num_workers),
        ("The grace period", grace_seconds, 0, 1_000_000),
    ]:
        if value is not None and not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, not {value}.")
    if len(set(hosts)) < len(hosts):
        raise ValueError("A host is listed twice. List each once, and give its number of workers.")
    for host in hosts:
        network.split_address(network.join_address(host, port or DEFAULT_PORT))
    if len(hosts) > 1 and min_workers is not None:
        raise ValueError("Restarting with fewer workers works only for a job on one host.")


@contextlib.contextmanager
def _addresses(hosts: Sequence[str], count: int, port: int | None) -> Iterator[list[str]]:
    """Every worker's address. Free ports stay reserved, so another job cannot pick them."""
    if port:
        ports = range(port, port + count)
        yield [network.join_address(host, n) for host in hosts or ["127.0.0.1"] for n in ports]
        return
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(network.bind("127.0.0.1")) for _ in range(count)]
        yield [network.join_address(*reserved.getsockname()) for reserved in sockets]


def _plan(
    base: Mapping[str, str],
    addresses: list[str],
    worker_id: int,
    slot: int,
    count: int,
    gpus: Sequence[str],
    pin: bool,
) -> Plan:
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": worker_id}}
    env = {**base, "TF_CONFIG": json.dumps(config)}
    if gpus:
        env[placement.GPU_VARIABLE] = ",".join(placement.share(gpus, slot, count))
    cores = placement.cores()
    if pin and len(cores) >= count:
        cores = placement.share(cores, slot, count)
    return Plan(worker_id, env, cores)


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Collects signals in a list. One that is ignored, as under nohup, stays ignored."""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (*_ENDING_SIGNALS, *_PASSED_SIGNALS, signal.SIGTSTP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    before = signal.signal(number, lambda number, _: caught.append(number))
                    stack.callback(signal.signal, number, before)
        yield caught


def _supervise(
    workers: Workers, signals: list[int], grace_seconds: float, console: output.Console
) -> tuple[dict[int, int], bool]:
    """Waits for the workers to end.

    Returns:
      The status of each worker that failed by itself, and whether a signal stopped the job.
    """
    term_at = kill_at = float("inf")
    stopped = failed = False
    own_statuses: dict[int, int] | None = None
    while workers.running and time.monotonic() < kill_at:
        time.sleep(0.02)
        workers.reap()
        now = time.monotonic()
        while signals:
            number = signals.pop(0)
            if number == signal.SIGTSTP:
                workers.signal(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                workers.signal(signal.SIGCONT)
                continue
            workers.signal(number)
            if number in _ENDING_SIGNALS:
                again = stopped and number == signal.SIGINT
                stopped, kill_at = True, now if again else min(kill_at, now + grace_seconds)
        if not (failed or stopped) and any(workers.statuses.values()):
            failed, term_at = True, now + _SELF_EXIT_SECONDS
            kill_at = term_at + min(grace_seconds, _KILL_AFTER_FAILURE_SECONDS)
        if now > term_at and workers.running:
            term_at, own_statuses = float("inf"), dict(workers.statuses)
            workers.signal(signal.SIGURG)  # Makes a worker that has joined print its stacks.
            time.sleep(0.1)
            workers.signal(signal.SIGTERM)
    for worker_id in workers.running:
        console.say(f"worker {worker_id} did not stop, so it is killed.")
    statuses = own_statuses or workers.statuses | dict.fromkeys(workers.running, -signal.SIGKILL)
    return {worker_id: status for worker_id, status in statuses.items() if status}, stopped


def _describe(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"
