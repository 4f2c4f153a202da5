"""Resuming iterables, with and without a state of their own."""

import json
import random
import warnings

import datasets
import jax
import numpy as np
from absl.testing import parameterized

from distribute import testing
from distribute.strategies.mirrored import MirroredStrategy

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding")  # Orbax, on jax 0.12.
    import grain


class Shuffled:
    def __init__(self, batch_size=2, rows=12):
        self.random, self.batch_size, self.rows = np.random.default_rng(0), batch_size, rows

    def __iter__(self):
        return iter(self.random.permutation(self.rows).reshape(-1, self.batch_size))


class KnowsItsGenerator(Shuffled):
    def state_dict(self):
        return self.random.bit_generator.state

    def load_state_dict(self, state):
        self.random.bit_generator.state = state


class HasAGenerator:
    def __init__(self, kind=np.random.RandomState):
        self.generator = kind(0)

    def __iter__(self):
        self.generator.shuffle(order := list(range(12)))
        return iter(np.array(order)[:, None])


class KnowsItsPlace:
    def __init__(self):
        self.epoch, self.at, self.reads = 0, 0, 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(12).reshape(-1, 2)
        while self.at < len(order):
            self.at, self.reads = self.at + 1, self.reads + 1
            yield order[self.at - 1]
        self.epoch, self.at = self.epoch + 1, 0

    def get_state(self):
        return jax.numpy.array([self.epoch, self.at]), b"\xff"

    def set_state(self, state):
        self.epoch, self.at = state[0].tolist()


def from_grain():
    return grain.MapDataset.range(12).shuffle(seed=0).batch(2).to_iter_dataset()


def grain_loader():
    sampler = grain.samplers.IndexSampler(12, shuffle=True, num_epochs=1, seed=0)
    batch = grain.transforms.Batch(2)
    return grain.DataLoader(data_source=range(12), sampler=sampler, operations=[batch])


def streamed():
    return datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(num_shards=2)


def rows(batch):
    return np.concatenate(jax.tree.leaves(batch)[0].values).tolist()


def distributed(source):
    return MirroredStrategy(jax.devices()[:1]).experimental_distribute_dataset(source)


def saved_at(data, step):
    for taken, _ in enumerate(data, 1):
        if taken == step:
            return data.get_state()


class StreamsTest(testing.TestCase):
    @parameterized.named_parameters(
        ("generator", KnowsItsGenerator),
        ("its_generator", HasAGenerator),
        ("numpy_generator", lambda: HasAGenerator(np.random.default_rng)),
        ("python_generator", lambda: HasAGenerator(random.Random)),
        ("place", KnowsItsPlace),
        ("grain", from_grain),
        ("grain_loader", grain_loader),
        ("hugging_face", lambda: streamed().batch(2)),
        ("shuffle_buffer", lambda: streamed().shuffle(seed=0, buffer_size=4).batch(2)),
    )
    def test_resuming_from_every_save(self, make):
        def train(data, log, saves):
            for _ in range(data.epoch, 3):
                for batch in data:
                    log.append(rows(batch))
                    saves.append((len(log), json.dumps(data.get_state())))
                saves.append((len(log), json.dumps(data.get_state())))
            return log

        saves = []
        log = train(distributed(make()), [], saves)
        self.assertCountEqual(np.ravel(log), list(range(12)) * 3)
        for done, state in saves[:15:2] + saves[5:6]:
            resumed = distributed(make())
            resumed.set_state(json.loads(state))
            self.assertEqual(train(resumed, log[:done], []), log, state)

    @parameterized.parameters(False, True)
    def test_a_hidden_generator_does_not_repeat_its_orders(self, is_restored):
        def train(states):
            data = distributed(source := Shuffled())
            if states:
                data.set_state(json.loads(states[0]))
                if is_restored:
                    source.random.bit_generator.state = states[1]
            for _ in range(data.epoch, 4):
                for step, batch in enumerate(data, 1):
                    last = step == 6 and json.dumps(data.get_state())
                    yield rows(batch), last and (last, source.random.bit_generator.state)

        log = list(train(None))
        for done in 6, 12, 18:
            rest = [batch for batch, _ in train(log[done - 1][1])]
            self.assertEqual(rest, [batch for batch, _ in log[done:]])

    def test_a_state_spares_reading_the_epoch_again(self):
        state, source = saved_at(distributed(KnowsItsPlace()), 5), KnowsItsPlace()
        resumed = distributed(source)
        resumed.set_state(state)
        self.assertLen(list(resumed), 1)
        self.assertLess(source.reads, 6)

    def test_a_look_does_not_move_a_source_that_has_a_state(self):
        data = distributed(KnowsItsPlace())
        first = rows(next(iter(data)))
        batches = [rows(batch) for batch in data]
        self.assertEqual((batches[0], len(batches)), (first, 6))

    def test_an_iterator_with_a_state_moves_back(self):
        data = distributed(iter(from_grain()))
        state = saved_at(data, 2)
        rest = [rows(batch) for batch in data]
        data.set_state(state)
        self.assertEqual([rows(batch) for batch in data], rest)
        self.assertLen(rest, 4)

    @parameterized.parameters(
        (Shuffled(), "other values, as after a new shuffle"),
        (Shuffled(4), "hold 12 rows and not 6, as with another batch size"),
        (Shuffled(rows=4), "has only 2"),
    )
    def test_other_batches_are_refused(self, source, message):
        data, resumed = distributed(Shuffled()), distributed(source)
        list(data)
        resumed.set_state(saved_at(data, 3))
        with self.assertRaisesRegex(ValueError, message):
            next(iter(resumed))

    def test_a_generator_that_has_begun_is_checked_too(self):
        state = saved_at(distributed([i] for i in range(4)), 3)
        same, other = distributed([i] for i in range(4)), distributed([-i] for i in range(4))
        next(iter(same)), next(iter(other))
        same.set_state(state)
        self.assertEqual([rows(batch) for batch in same], [[3]])
        self.assertRaisesRegex(ValueError, "other values", other.set_state, state)

    def test_the_order_may_be_set_after_the_restore(self):
        source = Shuffled()
        data, resumed = distributed(Shuffled()), distributed(source)
        list(data)
        resumed.set_state(saved_at(data, 3))
        iter(source)
        self.assertLen(list(resumed), 3)

    def test_labels_vouch_for_augmented_rows_only_if_they_tell_rows_apart(self):
        def resumed(labels):
            first, second = (
                distributed([(np.random.default_rng(seed).random(16), y) for y in labels])
                for seed in range(2)
            )
            second.set_state(saved_at(first, 3))
            return list(second)

        self.assertLen(resumed(np.random.default_rng(0).integers(10, size=(4, 16))), 1)
        for labels in np.ones(64), np.arange(64) % 2:
            self.assertRaisesRegex(ValueError, "other values", resumed, labels.reshape(4, 16))
