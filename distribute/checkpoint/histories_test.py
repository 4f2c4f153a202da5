"""Random histories of loops, looks, saves, kills and restores, against a simple model.

The model knows the position as (epoch, batches taken), and the directory as what each step holds.
Set DISTRIBUTE_TEST_HISTORIES to run more of them.
"""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import random
import signal
from unittest import mock

import numpy as np

import distribute
from distribute import testing
from distribute.checkpoint import folders
from xla_py.cluster import job as cluster

HISTORIES = int(os.environ.get("DISTRIBUTE_TEST_HISTORIES", "12"))
EPOCHS = 3


class Killed(BaseException):
    pass


@dataclasses.dataclass
class Progress:
    rows: list = dataclasses.field(default_factory=list)
    epochs: list = dataclasses.field(default_factory=list)


class History:
    """One run, made of as many jobs as it takes."""

    def __init__(self, test, seed, directory):
        self.test, self.chance, self.directory = test, random.Random(seed), directory
        choice = self.chance.choice
        self.rows, self.size = choice([(2, 2), (4, 2), (5, 2), (9, 3), (8, 2)])
        self.source = choice(["indexed", "shuffled", "list"])
        self.loop = choice([self.for_loop, self.islice_loop, self.next_loop])
        self.every, self.keep = choice([1, 2, 3]), choice([1, 2, None])
        self.length = -(-self.rows // self.size)
        self.log = [(seed, self.rows, self.size, self.source, self.loop.__name__, self.every)]
        self.saved = {}  # The model of the directory: by step, whether its files are sound.
        self.theirs = []

    def batches(self):
        return distribute.Batches(
            np.arange(self.rows), self.size, shuffle=self.source == "shuffled"
        )

    def rows_after(self, steps):
        """The model of the position: the batches of an unbroken run."""
        epochs = (self.batches().rows(epoch, 0) for epoch in range(EPOCHS))
        return [x.tolist() for x in itertools.islice(itertools.chain(*epochs), steps)]

    def happens(self, event, odds):
        if happens := self.chance.random() < odds:
            self.log.append(event)
        return happens

    def run(self):
        for lives in itertools.count():
            self.danger = 0.12 if lives < 6 else 0
            try:
                with mock.patch.object(cluster, "_current", cluster.Job()):
                    self.job()
                return self.check_directory()
            except SystemExit:
                self.log.append("stopped")
                self.commit(self.offered)
            except Killed:
                pass
            self.check_directory()
            if len(self.saved) > 1 and all(self.saved.values()) and self.happens("damage", 0.3):
                self.saved[max(self.saved)] = False
                (folders.complete(self.directory)[max(self.saved)] / "arrays/_METADATA").unlink()

    def job(self):
        self.strategy = strategy = distribute.MirroredStrategy()
        source = self.batches()
        if self.source == "list":
            source = list(source.rows(0, 0))
        self.data = strategy.experimental_distribute_dataset(source)
        self.other = strategy.experimental_distribute_dataset([np.zeros(1)] * 2)
        with strategy.scope():
            self.weight = distribute.Variable(np.zeros(2000, np.float32))
        self.progress = Progress()
        state = {"w": self.weight, "data": self.data, "progress": self.progress}
        self.manager = distribute.CheckpointManager(self.directory, state, max_to_keep=self.keep)
        self.offered = None
        with self.manager:
            self.look(0.2)
            self.restore()
            self.look(0.3)
            for epoch in range(self.data.epoch, EPOCHS):
                self.loop()
                self.progress.epochs.append(epoch)
                self.look(0.2)
                if self.happens("evaluation", 0.3):
                    self.interrupt()
                    list(self.other)
        self.test.assertEqual(self.progress.rows, self.rows_after(EPOCHS * self.length))
        if self.loop == self.for_loop:  # It alone runs the code after an epoch's last save.
            self.test.assertEqual(self.progress.epochs, list(range(EPOCHS)))

    def restore(self):
        sound = [step for step, is_sound in self.saved.items() if is_sound]
        wanted = self.chance.choice(sound) if sound and self.happens("go back", 0.15) else None
        self.step = self.manager.restore(wanted) or 0
        self.resumed, self.written = self.step, set()
        self.log.append(f"restored {self.step}")
        self.test.assertEqual(self.step, wanted or max(sound, default=0))
        self.test.assertEqual(self.weight.numpy()[-1], self.step)
        self.test.assertEqual(self.progress.rows, self.rows_after(self.step))

    def for_loop(self):
        for batch in self.data:
            self.train(batch)

    def islice_loop(self):
        for batch in itertools.islice(self.data, self.length):
            self.train(batch)

    def next_loop(self):
        batches = iter(self.data)
        for _ in range(self.length - self.step % self.length):
            self.train(next(batches))

    def look(self, odds):
        if self.happens("look", odds):
            next(iter(self.data))

    def train(self, batch):
        self.step += 1
        self.log.append(self.step)
        self.progress.rows.append(self.strategy.gather(batch, 0).tolist())
        self.test.assertEqual(self.progress.rows, self.rows_after(self.step))
        self.weight.assign(np.full(2000, self.step, np.float32))
        self.look(0.15)
        if self.happens("samples", 0.15):
            step = self.step + self.chance.choice([-1, 0, 1])
            self.theirs.append(self.directory / f"step_{step}/samples.txt")
            self.theirs[-1].parent.mkdir(parents=True, exist_ok=True)
            self.theirs[-1].write_text("samples")
        self.interrupt()
        if self.step % self.every == 0 and self.happens("kill in a save", self.danger):
            self.save_and_die()
        self.offered = self.step
        if self.manager.save(self.step, every=self.every):
            self.manager.wait()
            self.commit(self.step)
            self.check_directory()
        self.look(0.15)
        self.interrupt()

    def interrupt(self):
        if self.happens("kill", self.danger / 2):
            raise Killed
        if self.offered and self.happens("SIGTERM", self.danger / 2):
            signal.raise_signal(signal.SIGTERM)

    def save_and_die(self):
        """Every change to the file system fails from some point on, as if the job were dead."""
        count, last = itertools.count(), self.chance.randrange(25)

        def counted(real):
            def call(*args, **kwargs):
                if next(count) >= last:
                    raise OSError("killed")
                return real(*args, **kwargs)

            return call

        names = "rename", "rmdir", "unlink"
        with (
            mock.patch.multiple(os, **{name: counted(getattr(os, name)) for name in names}),
            contextlib.suppress(OSError, SystemExit),
        ):
            self.manager.save(self.step)
            self.manager.wait()
        # It may have got anywhere, but has lost no step without a later one in its place.
        left = self.manager.steps()
        self.test.assertContainsSubset(left, [*self.saved, self.step])
        earlier = [step for step, is_sound in self.saved.items() if is_sound and step < self.step]
        self.test.assertGreaterEqual(max(left, default=0), max(earlier, default=0))
        folder = folders.complete(self.directory)
        self.saved = {step: (folder[step] / "arrays/_METADATA").exists() for step in left}
        raise Killed

    def commit(self, step):
        kept = sorted(x for x in self.saved if x <= self.resumed or x in self.written)
        self.written.add(step)
        self.saved = {x: self.saved[x] for x in kept} | {step: True}
        self.saved = dict(sorted(self.saved.items())[-(self.keep or len(self.saved)) :])

    def check_directory(self):
        self.test.assertEqual(self.manager.steps(), list(self.saved))
        # A folder that is set aside takes the samples of its step along.
        found = {x.parent.name.partition(".")[0] for x in self.directory.glob("*/samples.txt")}
        self.test.assertEqual(found, {x.parent.name for x in self.theirs})


class HistoriesTest(testing.TestCase):
    def test_each_history_ends_as_an_unbroken_run_does(self):
        self.enter_context(mock.patch.object(os, "fsync"))
        root = pathlib.Path(self.create_tempdir())
        for seed in range(HISTORIES):
            history = History(self, seed, root / f"[{seed}]")
            try:
                history.run()
            except Exception as error:
                error.add_note(f"The history: {history.log}")
                raise
