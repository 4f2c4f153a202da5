"""Input and training on two workers."""

import collections

import datasets
import jax
import numpy as np
import optax
from absl.testing import parameterized

from distribute import functions, testing, trees
from distribute.input.batches import Batches
from distribute.strategies.multi_worker_mirrored import MultiWorkerMirroredStrategy
from distribute.training import losses
from distribute.training.optimizer import Optimizer

Rows = collections.namedtuple("Rows", "x y")
RANDOM = np.random.RandomState(0)
DATA = Rows(np.float32(RANDOM.randn(13, 3)), np.float32(RANDOM.randn(13)))


def errors(w, batch):
    return (batch.x @ w - batch.y) ** 2


def plain_training(batches):
    transform, w = optax.adam(0.1), np.zeros(3, np.float32)
    state = transform.init(w)
    for batch in batches:
        updates, state = transform.update(
            jax.grad(lambda w, b: errors(w, b).mean())(w, batch), state
        )
        w = optax.apply_updates(w, updates)
    return w


class Logged:
    def __init__(self):
        self.read = []

    def __len__(self):
        return 13

    def __getitem__(self, i):
        self.read.append(i)
        return i


class Augmented:
    def __init__(self, order, seed, labelled=True):
        self.order, self.random, self.labelled = order, np.random.default_rng(seed), labelled

    def __len__(self):
        return len(self.order)

    def __getitem__(self, i):
        return self.order[i] + self.random.random(), self.order[i] * self.labelled


class WorkersTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        self.strategy = MultiWorkerMirroredStrategy()
        self.worker = self.strategy.worker_id

    def train(self, dataset):
        with self.strategy.scope():
            w = trees.variables(np.zeros(3))
            optimizer = Optimizer(optax.adam(0.1), w)

        def step(batch):
            optimizer.apply_gradients(
                jax.grad(lambda w: losses.compute_average_loss(errors(w, batch)))(w.value())
            )

        train_step = functions.function(lambda batch: self.strategy.run(step, (batch,)))
        for batch in dataset:
            train_step(batch)
        return w.numpy()

    def test_a_large_weight_updates_alike_in_slices(self):
        def train(strategy):
            with strategy.scope():
                w = trees.variables(np.full((3, 1 << 15), 0.5))
                transform = optax.chain(optax.clip_by_global_norm(0.01), optax.lamb(0.1))
                optimizer = Optimizer(transform, w, accumulate=2)
            scale = np.linspace(0, 1, w.shape[1], dtype=np.float32)

            def step(batch):
                loss = lambda w: losses.compute_average_loss(errors((w * scale).mean(1), batch))  # noqa: E731
                optimizer.apply_gradients(jax.grad(loss)(w.value()))

            train_step = functions.function(lambda batch: strategy.run(step, (batch,)))
            # Worker 1 has no rows in the step that closes the second window.
            for batch in strategy.experimental_distribute_dataset(Batches(DATA, 4)):
                train_step(batch)
            return w, optimizer.state

        testing.assert_matches_one_device(train, self.strategy)

    @parameterized.parameters((3, 1), (0, 2), (2, 0))
    def test_streams_of_unequal_length(self, *lengths):
        pairs = [Rows(DATA.x[i : i + 2], DATA.y[i : i + 2]) for i in range(0, 12, 2)]
        streams = pairs[: lengths[0]], pairs[3 : 3 + lengths[1]]
        dataset = self.strategy.distribute_datasets_from_function(
            lambda at: iter(streams[at.input_pipeline_id])
        )
        each = testing.backend().devices
        steps = [
            streams[0][i : i + each] + streams[1][i : i + each]
            for i in range(0, max(lengths), each)
        ]
        expected = plain_training(
            jax.tree.map(lambda *x: np.concatenate(x), *step) for step in steps
        )
        self.assertAllClose(self.train(dataset), expected, rtol=1e-5)

    def test_a_long_stream_beside_a_short_one(self):
        own = [[self.worker * 1000 + i] for i in range(100 if self.worker else 40)]
        dataset = self.strategy.distribute_datasets_from_function(lambda _: own)
        seen = [int(row) for batch in dataset for row in self.strategy.gather(batch, 0)]
        self.assertEqual(sorted(seen), [*range(40), *range(1000, 1100)])

    def test_padding_to_the_longest_row_gives_one_devices_batches(self):
        def pad(rows):
            width = max(map(len, rows))
            return np.array([[*row, *[-1] * (width - len(row))] for row in rows])

        def batches():
            return Batches([[n] * n for n in range(1, 14)], 6, transform=pad)

        dataset = self.strategy.experimental_distribute_dataset(batches())
        self.assertAllEqual([self.strategy.gather(x, 0) for x in dataset], list(batches()))

    def test_each_worker_reads_only_its_rows_and_gathers_all_in_order(self):
        source = Logged()
        dataset = self.strategy.experimental_distribute_dataset(Batches(source, 4))
        batches = list(dataset)
        if self.strategy.is_chief:
            self.assertEqual(dataset.element_spec.shape, (None,))
        own = [[0, 1, 4, 5, 8, 9, 12], [2, 3, 6, 7, 10, 11]][self.worker]
        self.assertEqual(source.read, [*range(13), *own])  # After the rows that are compared.
        self.assertAllEqual(
            np.concatenate([self.strategy.gather(b, 0) for b in batches]), range(13)
        )

    @parameterized.parameters(1, 2, 4)
    def test_streams_resume_or_are_refused(self, steps):
        def make(sign=1):
            count = (5 if self.worker else 2) * testing.backend().devices
            own = [[sign * (self.worker * 100 + i + 1)] for i in range(count)]
            return self.strategy.distribute_datasets_from_function(lambda _: own)

        before, after, other, seen = make(), make(), make(-1), []
        for batch in before:
            seen.append(self.strategy.gather(batch, 0).tolist())
            if len(seen) == steps:
                state = before.get_state()
        after.set_state(self.strategy.broadcast(state))
        self.assertEqual([self.strategy.gather(b, 0).tolist() for b in after], seen[steps:])
        other.set_state(state)
        self.assertRaisesRegex(ValueError, "other values", list, other)

    def test_batches_as_streams_resume_in_their_order_and_augment_apart(self):
        def draw(_, generators):
            return [generator.random() for generator in generators]

        def make():
            batches = Batches(np.zeros(12), 2, shuffle=True, transform=draw)
            return self.strategy.distribute_datasets_from_function(lambda _: batches)

        before, after, seen = make(), make(), []
        list(before)
        for batch in before:
            seen.append(self.strategy.gather(batch, 0).tolist())
            if len(seen) == 1:
                after.set_state(before.get_state())
        self.assertEqual([self.strategy.gather(b, 0).tolist() for b in after], seen[1:])
        self.assertLen(set(np.concatenate(seen)), 24)

    def gathered(self, batches):
        dataset = self.strategy.experimental_distribute_dataset(batches)
        return [self.strategy.gather(batch, 0) for batch in dataset]

    def test_a_source_may_augment_at_random(self):
        ((x, y),) = self.gathered(Batches(Augmented(range(8), self.worker), 8))
        self.assertAllEqual((np.floor(x), y), (np.arange(8), np.arange(8)))

    def test_a_transform_draws_for_each_row_what_it_does_on_one_worker(self):
        def make():
            return Batches(np.zeros(7), 4, transform=lambda _, rngs: [r.random() for r in rngs])

        self.assertAllEqual(self.gathered(make()), list(make()))

    def test_a_transform_may_look_across_rows(self):
        for transform in (
            lambda x: x - x.mean(0),
            lambda x: np.sort(x),
            lambda x, rngs: x / x.max() + [r.random() for r in rngs],
        ):
            batches = Batches(np.arange(1.0, 12), 6, shuffle=True, transform=transform)
            self.assertAllEqual(self.gathered(batches), list(batches))

    def test_one_worker_may_ask_for_the_type(self):
        ids = np.arange(8).reshape(4, 2)
        for source in Batches(ids, 2), Batches(ids, 2, transform=np.abs), [ids[:2], ids[2:]]:
            dataset = self.strategy.experimental_distribute_dataset(source)
            if self.strategy.is_chief:
                spec = dataset.element_spec
                self.assertEqual((spec.shape, spec.dtype), ((None, 2), np.int32))
            self.assertAllEqual(np.concatenate([self.strategy.gather(b, 0) for b in dataset]), ids)

    def test_hugging_face_in_jax_format(self):
        table = datasets.Dataset.from_dict({"y": range(4), "text": list("abcd")})
        for source in (
            Batches(table.with_format("jax", ["y"]), 4),
            table.batch(4).with_format("jax", ["y"]),
        ):
            self.assertAllEqual(self.gathered(source), [{"y": np.arange(4)}])

    def test_workers_with_one_seed_do_not_augment_alike(self):
        for seed, rows in (0, 8), (self.worker, 4):
            random, sizes = np.random.default_rng(seed), []

            def noisy(x, random=random, sizes=sizes):
                sizes.append(len(x))
                return x + random.random(len(x))

            values = np.concatenate(self.gathered(Batches(np.zeros(16), 8, transform=noisy)))
            self.assertEqual((len(set(values.tolist())), sizes[-1]), (16, rows))

    def test_workers_that_read_different_data_are_told(self):
        own_order = np.random.RandomState(self.worker).permutation(8)
        subset = Augmented(own_order, self.worker, labelled=False)
        subset.indices = own_order
        for source, message in [
            (list(own_order.reshape(2, 4)), "at batch 0 their values differ.*same seed"),
            ([[1, 2]] * (2 + self.worker), "at batch 2 worker 0 has run out"),
            (Batches(own_order, 4), "differ in their checksum"),
            (Batches(Augmented(own_order, self.worker), 4), r"sampled rows of source\[1\]"),
            (Batches(subset, 4), "sampled rows of source.indices"),
            (Batches(range(8), 4, shuffle=True, seed=self.worker), "differ in their seed: 0 and 1"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                list(self.strategy.experimental_distribute_dataset(source))
        with self.assertRaisesRegex(ValueError, "same dtypes and ranks"):
            list(
                self.strategy.distribute_datasets_from_function(
                    lambda _: [[[1], [1.0]][self.worker]]
                )
            )
