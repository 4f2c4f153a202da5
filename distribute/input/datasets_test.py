import gc
import itertools
import threading

import jax
import numpy as np

from distribute import testing
from distribute.input import datasets
from distribute.input.batches import Batches
from distribute.strategies.mirrored import MirroredStrategy


class Examples:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return {"id": i, "tokens": [i] * (1 + i % 3)}


def padded(batch):
    longest = max(map(len, batch["tokens"]))
    return batch | {"tokens": np.array([np.pad(x, (0, longest - len(x))) for x in batch["tokens"]])}


def rows(batch):
    return np.concatenate(batch.values).tolist()


class DatasetsTest(testing.TestCase):
    def distributed(self, source, replicas=3):
        testing.require_devices(replicas)
        return MirroredStrategy(jax.devices()[:replicas]).experimental_distribute_dataset(source)

    def test_each_epoch_has_every_row_in_a_new_order(self):
        def epochs(dataset, read):
            return [[row for batch in dataset for row in read(batch)] for _ in range(2)]

        dataset = self.distributed(Batches(np.arange(20), 8, shuffle=True, seed=3))
        first, second = epochs(dataset, rows)
        self.assertEqual((sorted(first), sorted(second)), (list(range(20)),) * 2)
        self.assertNotEqual(first, second)
        self.assertEqual((len(dataset), dataset.epoch), (3, 2))
        self.assertEqual(epochs(Batches(range(20), 8, shuffle=True, seed=3), list), [first, second])

    def test_the_order_for_a_seed_never_changes(self):
        # Saved positions depend on it.
        order = next(iter(Batches(range(8), 8, shuffle=True, seed=5)))
        self.assertEqual(order.tolist(), [1, 0, 7, 3, 6, 4, 5, 2])

    def test_sources_as_people_hold_them(self):
        x = np.arange(10.0).reshape(5, 2)
        file = self.create_tempfile().full_path
        x.astype(">f4").tofile(file)
        for source in [
            x,
            x.tolist(),
            list(x),
            np.asfortranarray(x),
            jax.numpy.asarray(x),
            np.memmap(file, ">f4", "r", shape=x.shape),
        ]:
            for form in Batches(source, 4), [source[:4], source[:0], source[4:]]:
                if isinstance(source, list) and isinstance(form, list):
                    form = [x[:4].tolist(), x[4:].tolist()]
                self.assertEqual(
                    [rows(b) for b in self.distributed(form)], [x[:4].tolist(), x[4:].tolist()]
                )

    def test_examples_are_stacked_and_transformed(self):
        batches = list(self.distributed(Batches(Examples(4), 3, transform=padded)))
        self.assertEqual(
            [rows(b["tokens"]) for b in batches], [[[0, 0, 0], [1, 1, 0], [2, 2, 2]], [[3]]]
        )

    def test_a_reused_buffer_is_copied(self):
        def refilled(buffer=np.zeros((48, 16), np.float32)):  # noqa: B008
            for i in range(6):
                buffer[:] = i
                yield buffer

        self.assertEqual(
            [rows(b)[0][0] for b in list(self.distributed(refilled()))], list(range(6))
        )

    def test_reading_runs_ahead_on_another_thread_that_ends_with_the_dataset(self):
        ahead, threads = threading.Event(), set()

        def endless():
            for i in itertools.count():
                threads.add(threading.current_thread())
                if i == 2:
                    ahead.set()
                yield [i]

        dataset = self.distributed(endless())
        self.assertEqual(rows(next(iter(dataset))), [0])
        self.assertTrue(ahead.wait(60))
        self.assertEqual([rows(b) for b in itertools.islice(dataset, 2)], [[1], [2]])
        del dataset
        gc.collect()
        (thread,) = threads
        thread.join(60)
        self.assertFalse(thread.is_alive())

    def test_an_error_in_the_source_comes_in_its_turn(self):
        iterator = iter(self.distributed([1 // n] for n in (1, 0)))
        self.assertEqual(rows(next(iterator)), [1])
        self.assertRaises(ZeroDivisionError, next, iterator)

    def test_a_generator_cannot_give_a_silent_empty_epoch(self):
        dataset = self.distributed(x for x in [[1], [2]])
        self.assertEqual(dataset.element_spec.shape, (None,))
        self.assertLen(list(dataset), 2)
        self.assertRaisesRegex(RuntimeError, "used up", iter, dataset)

    def test_callbacks_see_the_position_before_each_batch(self):
        dataset, seen = self.distributed(Batches(np.arange(6), 2)), []
        datasets.before_batch.append(lambda: seen.append(dataset.get_state()["position"]))
        self.addCleanup(datasets.before_batch.pop)
        self.assertLen(list(dataset), 3)
        self.assertEqual(seen, [0, 2, 4])

    def test_bad_input(self):
        x = np.zeros(4)
        for error, message, make in [
            (
                ValueError,
                r"\['x'\] has 4 rows but source\['y'\] has 3",
                lambda: Batches({"x": x, "y": x[1:]}, 2),
            ),
            (ValueError, r"\[0\] has 4 rows but batch\[1\] has 3", lambda: [(x, x[1:])]),
            (
                ValueError,
                r"batch\['tokens'\] is not a rectangular",
                lambda: Batches(Examples(4), 4),
            ),
            (ValueError, "not a rectangular array of numbers", lambda: [{"text": ["a", "b"]}]),
            (ValueError, "is a scalar.*distribute.Batches", lambda: [{"x": x, "step": 3}]),
            (ValueError, "turned 4 rows into 2", lambda: Batches(x, 4, transform=lambda b: b[:2])),
            (ValueError, "at least 1, got 0", lambda: Batches(x, 0)),
            (ValueError, "no masked arrays", lambda: Batches(np.ma.masked_equal([1, 2], 2), 2)),
            (OverflowError, "do not fit int32", lambda: Batches(np.array([2**40]), 1)),
            (TypeError, "got a generator", lambda: Batches((i for i in x), 2)),
            (TypeError, "got a dict.*distribute.Batches", lambda: {"x": x}),
        ]:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                list(self.distributed(make()))
