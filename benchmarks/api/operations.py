"""Times the public operations on two CPU devices, each beside plain JAX or at two sizes.

Usage: python -m benchmarks.api.operations
"""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import distribute
import xla_py
from benchmarks.training.contestants import ours
from benchmarks.training.workloads import WORKLOADS
from distribute import dtensor
from distribute.testing.parity import compiles


def medians(*calls: Callable[[], Any], count: int = 200) -> list[float]:
    """The median milliseconds of each call, taking turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(count + 2):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken[2:]) for taken in times]


def show(what: str, first: float, other: str, second: float) -> None:
    print(f"| {what} | {first:.3g} | {other} | {second:.3g} | {first / second:.2f} |", flush=True)


def function_overhead(strategy: distribute.Strategy) -> None:
    initial = [np.ones(16, np.float32)] * 300
    with strategy.scope():
        weights = distribute.variables(initial)

    def step() -> None:
        distribute.assign(weights, [w + 1 for w in distribute.read(weights)])

    tracked = distribute.function(lambda: strategy.run(step))
    plain = jax.jit(lambda ws: [w + 1 for w in ws], donate_argnums=0)
    state = [distribute.read(weights)]

    def by_hand() -> None:
        state[0] = plain(state[0])
        state[0][0].block_until_ready()

    def with_function() -> None:
        tracked()
        weights[0].cell.value.block_until_ready()

    first, second = medians(with_function, by_hand)
    show("`function` that writes 300 variables", first, "`jax.jit` with donation", second)


def steps(strategy: distribute.Strategy) -> None:
    for name in "small MLP", "mid MLP":
        workload = WORKLOADS[name]
        step = ours.make_train_step(strategy, workload)
        sizes = 2 * workload.rows, 2 * workload.rows - 1
        even, uneven = strategy.experimental_distribute_dataset(map(workload.batch, sizes))
        calls = [
            functools.partial(f, x)
            for f, x in [(step, even), (step, uneven), (step.__wrapped__, even)]
        ]
        plain, unequal, eager = medians(*calls, count=40)
        show(f"{name}: a step on unequal pieces", unequal, "on equal ones", plain)
        show(f"{name}: a step outside `function`", eager, "inside", plain)
    data = distribute.Batches(workload.batch(1000), 128)
    step = ours.make_train_step(strategy, workload)
    with compiles.recorded() as names:
        for batch in strategy.experimental_distribute_dataset(data):
            step(batch)
    show(
        "programs compiled for an epoch with a short last batch (a count)", len(names), "without", 1
    )


def moving(strategy: distribute.Strategy, rows: int) -> None:
    by_rows, by_columns = (
        dtensor.Layout.batch_sharded(strategy.mesh, "batch", 2, axis) for axis in (0, 1)
    )
    tensor = dtensor.relayout(np.ones((rows, 256), np.float32), by_rows)
    value, whole = distribute.PerReplica(tensor), dtensor.Layout.replicated(strategy.mesh, 2)
    for what, call, target in [
        ("`gather`", lambda: strategy.gather(value, 0), whole.sharding),
        ("`relayout`", lambda: dtensor.relayout(tensor, by_columns), by_columns.sharding),
    ]:
        jitted = jax.jit(lambda x: x, out_shardings=target)
        first, second = medians(call, functools.partial(jitted, tensor), count=20)
        show(
            f"{what} of {tensor.nbytes >> 10:,} KiB",
            first,
            "`jax.jit` with `out_shardings`",
            second,
        )


def epoch(strategy: distribute.Strategy, rows: int) -> None:
    batches = distribute.Batches(np.ones((rows, 8), np.float32), 64, shuffle=True)
    for _ in strategy.experimental_distribute_dataset(batches):
        pass


def creation(strategy: distribute.Strategy, count: int) -> Any:
    with strategy.scope():
        return distribute.variables([np.ones(16, np.float32)] * count)


def first_step(strategy: distribute.Strategy, count: int) -> None:
    weights = creation(strategy, count)
    optimizer = distribute.Optimizer(optax.adam(1e-3), weights)
    shares = [np.ones(16, np.float32)] * count
    distribute.function(lambda: strategy.run(optimizer.apply_gradients, (shares,)))()


GROWING = {
    "an epoch of {:,} rows": (epoch, 200_000),
    "creating {:,} variables": (creation, 1000),
    "Adam's state and first step for {:,} variables, compiling included": (first_step, 60),
}


def grown(what: str, size: int) -> None:
    """Prints the milliseconds and the growth in peak KiB. It needs a process of its own."""
    jax.config.update("jax_enable_compilation_cache", False)
    strategy, (work, _) = distribute.MirroredStrategy(), GROWING[what]

    def peak() -> int:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    work(strategy, 2)
    before, start = peak(), time.perf_counter()
    work(strategy, size)
    print(1000 * (time.perf_counter() - start), peak() - before)


def growth() -> None:
    def measure(what: str, size: int) -> list[float]:
        command = [sys.executable, "-m", __spec__.name, what, str(size)]
        return [float(x) for x in subprocess.check_output(command, timeout=600).split()]

    for what, (_, size) in GROWING.items():
        (small, small_peak), (large, large_peak) = measure(what, size), measure(what, 10 * size)
        show(what.format(10 * size), large, "a tenth as many", small)
        show(
            "its growth in memory (MiB)",
            large_peak / 1024,
            "a tenth as many",
            max(small_peak, 1) / 1024,
        )


def imports() -> None:
    programs = (
        "import distribute as d; d.MultiWorkerMirroredStrategy, d.Optimizer",
        "import jax, optax",
    )
    calls = [functools.partial(subprocess.check_call, [sys.executable, "-c", x]) for x in programs]
    first, second = medians(*calls, count=5)
    show("importing a strategy and `Optimizer`", first, "importing jax and optax", second)


def main() -> None:
    xla_py.set_cpu_devices(2)
    if sys.argv[1:]:
        return grown(sys.argv[1], int(sys.argv[2]))
    strategy = distribute.MirroredStrategy()
    print("| Operation | ms | Compared with | ms | Ratio |\n| --- | --- | --- | --- | --- |")
    function_overhead(strategy)
    steps(strategy)
    for rows in 4, 32768:
        moving(strategy, rows)
    growth()
    imports()


if __name__ == "__main__":
    main()
