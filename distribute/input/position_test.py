"""A program that is resumed from any of its saves must do what the unbroken one did."""

import collections
import gc
import itertools
import json
import weakref

import jax
import numpy as np
from absl.testing import parameterized

from distribute import testing
from distribute.input.batches import Batches
from distribute.strategies.mirrored import MirroredStrategy

EPOCHS = 3


def rows(batch):
    return np.concatenate(batch.values).tolist()


def bar(iterable):
    for item in iterable:  # noqa: UP028
        yield item


def whole_loops(data, log, save):
    for epoch in range(data.epoch, EPOCHS):
        for _, batch in enumerate(bar(data)):
            log.append((data.epoch, rows(batch)))
            save()
        log.append(f"end of {epoch}")
        save()


def until_the_end(data, log, save):
    for epoch in range(data.epoch, EPOCHS):
        batches = iter(data)
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                break
            log.append(rows(batch))
            save()
        log.append(f"end of {epoch}")


def until_the_default(data, log, save):
    for epoch in range(data.epoch, EPOCHS):
        batches = iter(data)
        while (batch := next(batches, None)) is not None:
            log.append(rows(batch))
            save()
        log.append(f"end of {epoch}")


def counted_calls(data, log, save):
    for _ in range(data.epoch, EPOCHS):
        batches = iter(data)
        for _ in range(len(log) % 4, 4):
            log.append(rows(next(batches)))
            save()


def counted_slices(data, log, save):
    for epoch in range(data.epoch, EPOCHS):
        batches = iter(data)
        for batch in itertools.islice(batches, 4):
            log.append(rows(batch))
            save()
        log.append(f"end of {epoch}")
        save()


def counted_with_defaults(data, log, save):
    kept = iter(data)
    next(kept, None)
    for _ in range(data.epoch, EPOCHS):
        batches = iter(data)
        for _ in range(4):
            log.append(rows(next(batches, None)))
        save()


def part_of_each_epoch(data, log, save):
    for epoch in range(data.epoch, 4):
        batches = iter(data)
        log.extend(rows(next(batches)) for _ in range(3))
        if epoch:  # Before that, it cannot be told from a loop that was interrupted.
            save()


def by_steps(data, log, save):
    while len(log) < 4 * EPOCHS:
        for batch in data:
            log.append(rows(batch))
            save()


def with_looks(data, log, save):
    next(iter(data))
    for _ in data:
        break
    for epoch in range(data.epoch, EPOCHS):
        next(iter(data))
        for batch in data:
            log.append(rows(batch))
            next(iter(data))
            if len(log) % 2:
                list(data)
            save()
        log.append(f"end of {epoch}")
        next(iter(data))
        save()


def counted_with_looks(data, log, save):
    for _ in range(data.epoch, EPOCHS):
        batches = iter(data)
        for _ in range(len(log) % 4, 4):
            log.append(rows(next(batches)))
            next(iter(data))
            save()


def ends(log):
    return sum(isinstance(entry, str) for entry in log)


def own_counter(data, log, save):
    for epoch in range(ends(log), EPOCHS):
        for batch in data:
            log.append(rows(batch))
            save()
        log.append(f"end of {epoch}")
        save()


def own_counter_after_looks(data, log, save):
    assert data.epoch <= EPOCHS
    sample = None
    for sample in data:  # noqa: B007
        break
    other = next(iter(data), None)
    assert rows(sample) and rows(other)
    own_counter(data, log, save)


PROGRAMS = [
    own_counter,
    own_counter_after_looks,
    whole_loops,
    until_the_end,
    until_the_default,
    counted_calls,
    counted_slices,
    counted_with_defaults,
    part_of_each_epoch,
    by_steps,
    with_looks,
    counted_with_looks,
]


class PositionTest(testing.TestCase):
    def distributed(self, source, replicas=2):
        testing.require_devices(replicas)
        return MirroredStrategy(jax.devices()[:replicas]).experimental_distribute_dataset(source)

    @parameterized.product(program=PROGRAMS, shuffled=[True, False])
    def test_resuming_from_every_save(self, program, shuffled):
        def make(replicas):
            batches = Batches(np.arange(22), 6, shuffle=shuffled)
            return self.distributed(batches if shuffled else list(batches), replicas)

        data, log, saves = make(2), [], []
        program(data, log, lambda: saves.append((len(log), json.dumps(data.get_state()))))
        self.assertLen([x for x in log if not isinstance(x, str)], 12)
        for done, state in saves:
            resumed, rest = make(3), log[:done]
            resumed.set_state(json.loads(state) | {"own_count": program is own_counter})
            program(resumed, rest, lambda: None)
            self.assertEqual(rest, log, state)
            end = resumed.get_state()
            self.assertEqual(end["epoch"] + end["exhausted"], data.get_state()["epoch"], state)

    @parameterized.parameters(4, 6, 8)
    def test_zipped_datasets_resume_from_every_save(self, other_rows):
        def train(log, states, saves):
            pair = [self.distributed(Batches(range(n), 2, shuffle=True)) for n in (6, other_rows)]
            for data, state in zip(pair, states, strict=False):
                data.set_state(state | {"own_count": True})
            for epoch in range(ends(log), EPOCHS):
                for a, b in zip(*pair, strict=False):
                    log.append((rows(a), rows(b)))
                    saves.append((list(log), [data.get_state() for data in pair]))
                log.append(f"end of {epoch}")

        train(log := [], (), saves := [])
        for rest, states in saves:
            train(rest, states, [])
            self.assertEqual(rest, log, states)

    def test_a_cycle_of_a_part_of_an_epoch_is_refused(self):
        data, resumed = (self.distributed(Batches(np.arange(4), 2)) for _ in range(2))
        middle, last = [data.get_state() for _ in data]
        resumed.set_state(last)
        self.assertLen([rows(b) for b in itertools.islice(itertools.cycle(resumed), 5)], 5)
        resumed.set_state(middle)
        batches = itertools.cycle(resumed)
        self.assertEqual(rows(next(batches)), [2, 3])
        self.assertRaisesRegex(RuntimeError, "only the rest", next, batches)

    def test_looks_do_not_change_the_order(self):
        logs = [], []
        for program, log in zip((counted_calls, counted_with_looks), logs, strict=True):
            program(self.distributed(Batches(np.arange(8), 2, shuffle=True)), log, lambda: None)
        self.assertEqual(*logs)

    def test_a_repeated_look_draws_new_batches(self):
        data = self.distributed(Batches(np.arange(100), 4, shuffle=True))
        self.assertLen({tuple(rows(next(iter(data)))) for _ in range(5)}, 5)
        self.assertEqual((data.epoch, data.get_state()["position"]), (0, 0))

    @parameterized.parameters(1, 2, 3)
    def test_a_save_after_a_loop_was_left(self, steps):
        before, after = (self.distributed(Batches(np.arange(8), 2)) for _ in range(2))
        for step, _ in enumerate(before, 1):
            if step == steps:
                break
        after.set_state(before.get_state())
        self.assertEqual([row for b in after for row in rows(b)], list(range(2 * steps, 8)))

    def test_an_iterator_follows_a_restore(self):
        data = self.distributed(Batches(np.arange(8), 2))
        batches = iter(data)
        next(batches)
        state = data.get_state()
        next(batches), next(batches)
        data.set_state(state)
        self.assertEqual([rows(b) for b in batches], [[2, 3], [4, 5], [6, 7]])

    def test_a_counted_loop_over_a_generator(self):
        before, after = (self.distributed([i] for i in range(3)) for _ in range(2))
        self.assertLen(list(itertools.islice(before, 3)), 3)
        after.set_state(before.get_state())
        self.assertEqual((before.epoch, after.epoch, list(after), after.epoch), (1, 1, [], 1))

    @parameterized.parameters(
        (False, 4, False, [[[4, 5]], [[0, 1], [2, 3], [4, 5]]]),
        (False, 6, True, [[], [[0, 1], [2, 3], [4, 5]]]),
        (True, 1, False, [[[2, 3], [4, 5]], [[0, 1], [2, 3], [4, 5]]]),
    )
    def test_positions_as_the_first_release_saved_them(self, listed, position, exhausted, expected):
        batches = Batches(np.arange(6), 2)
        data = self.distributed(list(batches) if listed else batches)
        of = {"reads": "global batches"} if listed else {"rows": 6, "seed": None}
        state = {"epoch": 1, "pass": 1, "position": position, "exhausted": exhausted, "of": of}
        data.set_state(state)
        self.assertEqual([[rows(b) for b in data] for _ in range(data.epoch, 3)], expected)

    def test_a_position_in_other_data_is_refused(self):
        data = self.distributed(Batches(np.arange(9), 3, shuffle=True))
        other = self.distributed(Batches(np.arange(9), 3, shuffle=True, seed=1))
        for _ in itertools.islice(data, 2):
            with self.assertRaisesRegex(ValueError, "skipped or repeated"):
                other.set_state(data.get_state())

    @parameterized.parameters(np.asarray, list, collections.deque)
    def test_a_source_in_another_order_is_refused(self, kind):
        def make(order, scale=1):
            return self.distributed(Batches((kind(order), kind(order * scale)), 3))

        data, scaled, other = make(np.arange(9)), make(np.arange(9), 2), make(np.arange(9)[::-1])
        for _ in itertools.islice(data, 2):
            scaled.set_state(data.get_state()), other.set_state(data.get_state())
        self.assertEqual([rows(ids) for ids, _ in scaled], [[6, 7, 8]])
        self.assertRaisesRegex(ValueError, "in another order", iter, other)

    @parameterized.parameters("whole", "left", "failed")
    def test_a_loop_keeps_nothing_of_its_callers(self, how):
        def trial(data):
            weights = np.zeros(1)
            try:
                for _ in itertools.islice(data, 2 if how == "left" else None):
                    data.get_state()
            except ValueError:
                self.assertEqual(how, "failed")
            return weakref.ref(weights)

        data = self.distributed([[1], [2], [3], [[4], []] if how == "failed" else [4]])
        weights = trial(data)
        gc.collect()
        self.assertIsNone(weights())
