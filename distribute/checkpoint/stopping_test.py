"""What SIGTERM saves. jobs_test.py has the same with several workers."""

import contextlib
import pathlib
import signal
from unittest import mock

import numpy as np
from absl.testing import parameterized

import distribute
from distribute import testing
from xla_py.cluster import job as cluster


class StoppingTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        # A job that has had the signal never forgets it.
        self.enter_context(mock.patch.object(cluster, "_current", cluster.Job()))
        self.root = pathlib.Path(self.create_tempdir())
        self.strategy = distribute.MirroredStrategy()
        self.state = self.fresh()
        self.weight = self.state["w"]
        self.train = distribute.function(lambda: self.weight.assign_add(1).value())

    def fresh(self):
        with self.strategy.scope():
            state = {"w": distribute.Variable(np.zeros(2000)), "n": distribute.Variable(0)}
            state["loss"] = distribute.metrics.Mean()
        return state | {"data": self.dataset(), "log": {"epochs": []}}

    def dataset(self):
        return self.strategy.experimental_distribute_dataset(distribute.Batches(np.arange(6), 2))

    def manager(self, name, state=None, **options):
        manager = distribute.CheckpointManager(self.root / name, state or self.state, **options)
        return self.enter_context(manager)

    def saved(self, name):
        step = distribute.CheckpointManager(self.root / name, state := self.fresh()).restore()
        self.assertEqual(state["w"].numpy()[0], step)
        return step, state

    @contextlib.contextmanager
    def assert_stops(self):
        signal.raise_signal(signal.SIGTERM)
        with self.assertRaises(SystemExit) as caught:
            yield
        self.assertEqual(caught.exception.code, 143)

    @parameterized.parameters("save", "batch")
    def test_every_manager_saves_and_the_best_checkpoint_stays(self, where):
        last, best = self.manager("last"), self.manager("best", {"w": self.weight}, max_to_keep=1)
        reader = self.manager("other")
        for step in range(1, 6):
            self.train()
            last.save(step, every=100)
            if step == 2:
                best.save(step)
        with self.assert_stops():
            last.save(5, every=100) if where == "save" else next(iter(self.dataset()))
        self.assertEqual((last.steps(), best.steps(), reader.steps()), ([5], [2, 5], []))
        self.saved("last")

    def test_a_manager_that_counts_epochs_gets_no_number_of_a_step(self):
        steps, epochs = self.manager("steps"), self.manager("epochs")
        for step in range(1, 8):
            self.train()
            steps.save(step, every=100)
            if step % 3 == 0:
                epochs.save(step // 3)
        with self.assert_stops():
            steps.save(7, every=100)
        self.assertEqual((steps.steps(), epochs.steps()), ([7], [1, 2]))

    def test_one_failure_does_not_stop_the_others(self):
        good, bad = self.manager("good"), self.manager("bad", {"names": np.array(["a"])})
        good.save(1, every=100), bad.save(1, every=100)
        signal.raise_signal(signal.SIGTERM)
        with self.assertRaisesRegex(TypeError, "Cannot save names"):
            bad.save(1, every=100)
        self.assertEqual(good.steps(), [1])

    def test_an_evaluation_saves_what_the_last_call_saw(self):
        manager, state = self.manager("run"), self.state
        evaluate = distribute.function(lambda: state["loss"].update(self.weight.value()))
        for step, _ in enumerate(state["data"], 1):
            self.train(), state["n"].assign(step)
            position = state["data"].get_state()
            manager.save(step, every=100)
        state["log"]["epochs"].append(0)
        state["n"].assign(0)
        batches = iter(self.dataset())
        next(batches), evaluate()
        with self.assert_stops():
            next(batches)
        step, saved = self.saved("run")
        self.assertEqual((step, saved["n"].numpy(), saved["log"]), (3, 3, {"epochs": []}))
        self.assertEqual((state["loss"].count(), saved["loss"].count()), (2000, 0))
        self.assertEqual(saved["data"].get_state(), position)

    @parameterized.parameters("train", "assign")
    def test_weights_that_have_changed_wait_for_the_next_call(self, how):
        manager = self.manager("run")
        self.train()
        manager.save(1, every=100)
        self.train() if how == "train" else self.weight.assign(np.full(2000, 2.0))
        with self.assert_stops():
            list(self.dataset())
            manager.save(2, every=100)
        self.assertEqual((manager.steps(), self.saved("run")[0]), ([2], 2))
