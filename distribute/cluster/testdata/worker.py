"""A tiny training program, in which one worker misbehaves at step 3.

Usage: python worker.py SCENARIO WORKER [FOLDER]
"""

import contextlib
import ctypes
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import distribute
from xla_py.cluster import job as job_lib

STEPS, FAULTY_STEP = 6, 3
# Start-up has the default limit, since a loaded machine may be slow to get through it.
SHORT_LIMIT = float(os.environ.get("SHORT_LIMIT", 3))
LONG_WORK_LIMIT = SHORT_LIMIT / 2


def report(**values):
    os.write(1, f"report {json.dumps(values)}\n".encode())


def scheduling_policies():
    """Each thread's, the main one's first."""
    policies = [os.sched_getscheduler(0)]
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            policies += [os.sched_getscheduler(thread.id)] * (thread.id != os.getpid())
    return policies


def shorten_limit(seconds=SHORT_LIMIT):
    options = distribute.CommunicationOptions(timeout_seconds=seconds)
    distribute.MultiWorkerMirroredStrategy(communication_options=options)


def read_slow_disk(seconds=3600):
    time.sleep(seconds)


class Training:
    def __init__(self):
        self.strategy = strategy = distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            self.total = distribute.Variable(0.0, name="total")

        def replica_step():
            context = distribute.get_replica_context()
            own = jnp.float32(context.replica_id_in_sync_group + 1)
            return context.all_reduce("SUM", own)

        @distribute.function
        def step():
            self.total.assign_add(strategy.reduce("MEAN", strategy.run(replica_step), axis=None))

        self.step = step

    def collective(self, kind, value):
        def replica_fn():
            context = distribute.get_replica_context()
            if kind == "gather":
                return context.all_gather(value, axis=0)
            return context.all_reduce("SUM", value)

        result = self.strategy.experimental_local_results(self.strategy.run(replica_fn))
        report(number=str(result))


def crash(scenario, training, guilty, folder):
    if not guilty or (scenario == "kill_once" and os.environ["DISTRIBUTE_RESTART_COUNT"] != "0"):
        return
    if scenario == "raise":
        raise KeyError("no column 'label'")
    if scenario.startswith("exit"):
        sys.exit(int(scenario.removeprefix("exit")))
    if scenario == "kill_with_child" and os.fork() == 0:  # As a data loader would.
        read_slow_disk()
    os.kill(os.getpid(), signal.SIGKILL)


def disagree(scenario, training, guilty, folder):
    usual = np.ones(3, np.float32)
    if scenario == "keys":
        training.collective("sum", {"count" if guilty else "loss": usual})
    elif not guilty:
        training.collective("sum", usual)
    elif scenario == "kind":
        training.collective("gather", usual)
    else:
        training.collective(
            "sum", np.ones(4, np.float32) if scenario == "shape" else np.int32(usual)
        )


def differ_and_finish(scenario, training, guilty, folder):
    add = distribute.function(lambda amount: training.total.assign_add(amount).value())
    add(1.0)
    add(1.0 + guilty)
    sys.exit()


def call_alone(scenario, training, guilty, folder):
    if scenario == "lone_save":
        manager = distribute.CheckpointManager(folder, {"total": training.total})
        report(fault=time.monotonic())
        if guilty:
            manager.save(FAULTY_STEP)
    elif guilty:
        training.strategy.barrier()


def stall(scenario, training, guilty, folder):
    shorten_limit()
    if not guilty:
        return
    if scenario == "sleep":
        read_slow_disk()
    elif scenario == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif scenario == "hold_lock":
        ctypes.PyDLL(None).sleep(3600)  # Ends at the signal that asks for its stack.
        read_slow_disk()
    else:
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)


def stall_input(scenario, training, guilty, folder):
    def batches():
        if guilty or scenario == "sleep_in_all_input":
            read_slow_disk()
        yield np.ones(2)

    shorten_limit()
    list(training.strategy.distribute_datasets_from_function(lambda _: batches()))


def stall_long_work(scenario, training, guilty, folder):
    def stalls(*_):
        if guilty:
            read_slow_disk()

    if scenario == "sleep_in_restore":
        manager = distribute.CheckpointManager(folder, {"total": training.total})
        manager.save(FAULTY_STEP)
        manager.wait()
        # A pipe that nobody writes to blocks a reader, as a hung disk does.
        for path in [*pathlib.Path(folder).rglob("_METADATA")] * guilty:
            path.unlink()
            os.mkfifo(path)
        training.strategy.barrier()
        shorten_limit(LONG_WORK_LIMIT)
        manager.restore()
    else:
        shorten_limit(LONG_WORK_LIMIT)
        distribute.function(stalls)()


def finish_last(scenario, training, guilty, folder):
    shorten_limit(LONG_WORK_LIMIT)
    if guilty:
        read_slow_disk()
    sys.exit(3 if scenario == "sleep_after_failure" else 0)


def plain_jax(scenario, training, guilty, folder):
    """One worker sums a sharded array. The others are stuck, or have finished."""
    mesh = training.strategy.mesh
    sharded = distribute.dtensor.relayout(
        distribute.dtensor.copy_to_mesh(np.ones(4), distribute.dtensor.Layout.replicated(mesh, 1)),
        distribute.dtensor.Layout(mesh.dim_names, mesh),
    )
    total = jax.jit(jnp.sum)
    for _ in range(2 * (scenario == "lone_jit")):
        total(sharded).block_until_ready()
    shorten_limit()
    if guilty:
        report(number=float(total(sharded) if scenario == "lone_jit" else sharded.sum()))
    elif scenario != "lone_sum":
        read_slow_disk()
    sys.exit()


def dawdle(scenario, training, guilty, folder):
    """Each of these takes longer than the limit, and is no fault."""
    shorten_limit()
    delay = (SHORT_LIMIT + 1) * guilty

    @distribute.function
    def slow_to_compile():
        time.sleep(delay)
        return training.strategy.reduce(
            "SUM", training.strategy.run(lambda: jnp.ones(2)), axis=None
        )

    slow_to_compile()
    # One worker is always in the same line of plain JAX, but never for long in the same call.
    total = jax.jit(jnp.sum)
    sharded = training.strategy.run(lambda: jnp.ones(2)).get_dtensor()
    for _ in range(12):
        time.sleep(delay / 8)
        total(sharded)
    time.sleep(delay)
    training.strategy.barrier(timeout_seconds=600)


def preempt(scenario, training, guilty, folder):
    job = job_lib.current()
    job.handle_preemption()
    while not job.stop_requested():
        training.step()
        if guilty and job.step == 50:
            os.kill(os.getpid(), signal.SIGTERM)
    report(stopped_at=job.step, total=float(training.total.numpy()))
    sys.exit(143)


SCENARIOS = {
    **dict.fromkeys(["kill", "kill_once", "kill_with_child", "raise", "exit0", "exit3"], crash),
    **dict.fromkeys(["kind", "shape", "dtype", "keys"], disagree),
    **dict.fromkeys(["lone_save", "lone_barrier"], call_alone),
    **dict.fromkeys(["sleep", "freeze", "hold_lock", "cut_link"], stall),
    **dict.fromkeys(["lone_sum", "lone_sum_while_stuck", "lone_jit"], plain_jax),
    **dict.fromkeys(["sleep_in_input", "sleep_in_all_input"], stall_input),
    **dict.fromkeys(["sleep_in_trace", "sleep_in_restore"], stall_long_work),
    **dict.fromkeys(["sleep_at_the_end", "sleep_after_failure"], finish_last),
    "differ_and_finish": differ_and_finish,
    "dawdle": dawdle,
    "preempt": preempt,
    "healthy": lambda *_: None,
}


def main(scenario, culprit, folder=None):
    report(started=time.monotonic())
    training = Training()
    strategy = training.strategy
    guilty = strategy.worker_id == int(culprit)
    listeners = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    report(
        worker=strategy.worker_id,
        workers=strategy.num_workers,
        transport=strategy.transport,
        policies=scheduling_policies(),
        listens_on=sorted({each.laddr.ip.removeprefix("::ffff:") for each in listeners}),
    )
    for step in range(STEPS):
        if step == FAULTY_STEP:
            training.total.numpy()
            report(fault=time.monotonic())
            SCENARIOS[scenario](scenario, training, guilty, folder)
        training.step()
    report(total=float(training.total.numpy()))
    if scenario == "dawdle" and guilty:
        time.sleep(SHORT_LIMIT + 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
