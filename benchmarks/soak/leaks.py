"""Trains for a long time, saving and restoring as it goes, and checks that nothing piles up.

    distribute launch -n 2 -m benchmarks.soak.leaks

Each worker compares itself after the first fifth of the steps and at the end. The status is 1 if
it has gained descriptors or shared segments, or more memory or threads than allocators and thread
pools vary by.
"""

import argparse
import gc
import tempfile

import psutil

import distribute
from benchmarks.soak import model

ALLOWED = {"MB": 6.0, "descriptors": 0, "segments": 0, "threads": 16}


def usage() -> dict[str, int]:
    gc.collect()
    own = psutil.Process()
    return {
        "MB": own.memory_info().rss >> 20,
        "descriptors": own.num_fds(),
        "segments": sum("s" in mapping.perms for mapping in own.memory_maps(grouped=False)),
        "threads": own.num_threads(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--save-every", type=int, default=1000)
    args = parser.parse_args()
    strategy = distribute.MultiWorkerMirroredStrategy()
    samples = []
    with tempfile.TemporaryDirectory() as own:
        training = model.Training(strategy, strategy.broadcast(own), width=64)
        step = 0
        for part in range(1, 11):
            for step in training.steps(step, args.steps * part // 10):  # noqa: B020
                training.manager.save(step, every=args.save_every)
            training.manager.save(step)
            training.manager.restore()
            if part % 2 == 0:
                samples.append(usage())
                print(f"step {step}: {samples[-1]}")
        strategy.barrier()
    if grown := [name for name, n in ALLOWED.items() if samples[-1][name] - samples[0][name] > n]:
        raise SystemExit(f"Worker {strategy.worker_id} leaks: {', '.join(grown)}.")


if __name__ == "__main__":
    main()
