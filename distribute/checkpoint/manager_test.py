import asyncio
import collections
import errno
import functools
import gc
import json
import os
import pathlib
import shutil
import signal
import sys
import threading
import tracemalloc
import zlib
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from flax import core, linen
from safetensors import numpy as safetensors

import distribute
from distribute import dtensor, testing
from distribute.checkpoint import claims, manifest, storage

ocp = storage.orbax()
VERSION_1 = pathlib.Path(__file__).parent / "testdata/version_1"
Point = collections.namedtuple("Point", "x y")


def on(count, kind=distribute.FullyShardedStrategy, **options):
    testing.require_devices(count)
    return kind(
        mesh=dtensor.create_mesh({"batch": count}, devices=jax.devices()[:count]), **options
    )


def variables(strategy, tree):
    with strategy.scope():
        return distribute.variables(tree)


def data_file(folder):
    return max((p for p in folder.rglob("d/*")), key=lambda path: path.stat().st_size)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


class Case(testing.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir(), "run")

    def manager(self, state, **options):
        return self.enter_context(distribute.CheckpointManager(self.directory, state, **options))

    def save(self, state, step=1):
        with distribute.CheckpointManager(self.directory, state) as manager:
            manager.save(step)

    def counter(self, steps, **options):
        """A manager that has saved a weight with the value of each step."""
        weight = variables(on(2), np.zeros(4096, np.float32))
        manager = self.manager({"w": weight}, **options)
        for step in steps:
            weight.assign(np.full(4096, step, np.float32))
            manager.save(step)
        manager.wait()
        return manager, weight

    def listing(self):
        return sorted(set(os.listdir(self.directory)) - {claims.FILE})


class ContentsTest(Case):
    def test_shards_load_on_any_devices_and_plain_orbax_reads_them(self):
        self.save({"w": variables(on(4), np.arange(12.0))})
        for count in (3, 1):
            weight = variables(on(count), np.zeros(12))
            self.assertEqual(self.manager({"w": weight}).restore(), 1)
            self.assertAllEqual(weight.numpy(), np.arange(12))
            self.assertEqual([x.shape for x in dtensor.unpack(weight)], [(12 // count,)] * count)
        with ocp.PyTreeCheckpointer() as plain:
            where = {"w": ocp.RestoreArgs(restore_type=np.ndarray)}
            read = plain.restore(self.directory / "step_1/arrays", restore_args=where)
        self.assertAllEqual(read, {"w": np.arange(12)})

    def test_large_arrays_are_cut_into_chunks_but_never_into_crumbs(self):
        tree = {"prime": np.ones(2_097_169, np.float32), "even": np.ones((4096, 1024), np.float32)}
        self.save(variables(on(1), tree))
        with ocp.PyTreeCheckpointer() as plain:
            stored = plain.metadata(self.directory / "step_1/arrays").item_metadata
        sizes = {name: np.prod(stored[name].storage.chunk_shape) for name in tree}
        self.assertEqual(sizes, {"prime": 2_097_169, "even": 2048 * 1024})

    def test_every_dtype_and_shape_and_odd_key(self):
        def tree(seed):
            values = np.random.default_rng(seed).uniform(0, 7, (4, 3))
            dtypes = ["bfloat16", "float16", "float8_e4m3fn", "int8", "int4", "uint32", "complex64"]
            odd = ["a.b", "a/b", "a%2Eb", "a b", "ü\n", "..", "zarr.json", "_METADATA", "x" * 300]
            return {
                **{dtype: values.astype(jnp.dtype(dtype)) for dtype in dtypes},
                **{key: np.float32(seed + i) for i, key in enumerate(odd)},
                "bool": values > 3,
                "special": np.float32([np.nan, -np.inf, -0.0, seed]),
                "zeros": np.full(4, 1 - seed, np.float32),
                "empty": np.zeros((0, 3), np.float32),
                "key": jax.random.key(seed),
                "keys": jax.random.split(jax.random.key(seed, impl="rbg"), 4),
            }

        def bits(x):
            is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
            return str(x.dtype), np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

        self.save({"tree": variables(on(4), tree(1))})
        restored = variables(on(2), tree(0))
        self.manager({"tree": restored}).restore()
        self.assertEqual(jax.tree.map(bits, distribute.read(restored)), jax.tree.map(bits, tree(1)))

    def test_plain_values_come_back_with_their_types(self):
        plain = {"n": 2**70, "s": "é", "none": None, "inf": -np.inf, 3: (True, Point(1, [2.5]))}
        layout = dtensor.Layout(["batch"], on(2).mesh)
        weight = variables(on(2), np.ones(2))
        self.save(
            {
                "plain": plain,
                "best": jnp.float32(0.5),
                "history": [np.float64(0.1), jax.random.key(7)],
                "table": np.arange(1000, dtype=">i8").reshape(10, 100).T,
                "dtensor": dtensor.relayout(jnp.arange(256.0), layout),
                "mixed": ({"w": weight, "seen": 4}, 5),
            }
        )
        history, mixed = [], {"w": weight, "seen": 0}
        wider = dtensor.Layout(["batch"], on(4).mesh)
        state = {
            "plain": {},
            "best": np.inf,
            "history": history,
            "table": None,
            "mixed": (mixed, 0),
        }
        state["dtensor"] = dtensor.relayout(jnp.zeros(256), wider)
        self.manager(state).restore()
        self.assertEqual(repr(state["plain"]), repr(plain))
        self.assertIsInstance(state["best"], jax.Array)
        self.assertEqual(state["best"], 0.5)
        self.assertIs(state["history"], history)
        self.assertEqual(repr(history), repr([np.float64(0.1), jax.random.key(7)]))
        self.assertAllEqual(state["table"], np.arange(1000).reshape(10, 100).T)
        self.assertEqual(state["table"].dtype, np.int64)
        self.assertAllEqual(state["dtensor"], np.arange(256))
        dtensor.check_layout(state["dtensor"], wider)
        self.assertEqual((mixed["seen"], state["mixed"][1]), (4, 5))

    def test_a_state_of_plain_values_alone(self):
        self.save({"epoch": 3}, step=0)
        state = {"epoch": 0}
        self.assertEqual(self.manager(state).restore(), 0)
        self.assertEqual(state, {"epoch": 3})

    def test_modules_keep_their_settings_and_get_their_weights(self):
        def state(seed, rate):
            mlp = eqx.nn.MLP(2, 2, 4, 1, activation=jax.nn.relu, key=jax.random.key(seed))
            boxed = linen.Partitioned(np.full(2, seed, np.float32), ("model",))
            tree = {
                "equinox": eqx.nn.Sequential([mlp, eqx.nn.Dropout(rate)]),
                "flax": core.freeze({"params": {"kernel": boxed}}),
                "nothing": core.freeze({}),
                "by_hand": {"w": np.float32(seed), "activation": jax.nn.gelu},
            }
            return variables(on(2), tree) | {"raw": mlp}

        def arrays(tree):
            return [x for x in jax.tree.leaves(distribute.read(tree)) if eqx.is_array(x)]

        saved, restored = state(1, 0.5), state(2, 0.1)
        self.save(saved)
        self.manager(restored).restore()
        self.assertLen(arrays(restored), 10)
        self.assertAllEqual(arrays(restored), arrays(saved))
        self.assertEqual(restored["equinox"].layers[1].p, 0.1)

    def test_a_tied_weight_is_stored_once(self):
        tied = variables(on(2), np.arange(4.0))
        self.save({"encoder": tied, "decoder": tied})
        self.assertLen(manifest.read(self.directory / "step_1")["arrays"], 1)
        untied = variables(on(2), {"encoder": np.zeros(4), "decoder": np.zeros(4)})
        self.manager(untied).restore()
        distribute.function(lambda: [x.assign_add(1) for x in untied.values()])()
        self.assertAllEqual(list(distribute.read(untied).values()), [np.arange(1, 5)] * 2)
        self.save(untied, step=2)
        with self.assertRaisesRegex(ValueError, "decoder: tied to encoder in the state, but not"):
            self.manager({"encoder": tied, "decoder": tied}).restore()

    @parameterized.parameters(("SUM", 6), ("MEAN", 2), ("ONLY_FIRST_REPLICA", 1), ("NONE", None))
    def test_copies_are_exact_on_as_many_replicas_and_combined_on_others(self, how, combined):
        def make(count):
            with on(count).scope():
                zero = jnp.zeros((), jnp.bfloat16)
                return distribute.Variable(zero, synchronization="ON_READ", aggregation=how)

        saved, same, fewer = make(3), make(3), make(2)
        context = distribute.get_replica_context
        saved.strategy.run(lambda: saved.assign(context().replica_id_in_sync_group + 1))
        self.save({"v": saved})
        self.manager({"v": same}).restore()
        self.assertEqual(list(map(float, same.values)), [1, 2, 3])
        if combined is None:
            with self.assertRaisesRegex(ValueError, "v has a different value on each of the 3"):
                self.manager({"v": fewer}).restore()
        else:
            self.manager({"v": fewer}).restore()
            self.assertEqual(float(fewer.value()), combined)

    def test_a_mismatch_names_each_path_and_changes_nothing(self):
        ones = np.ones(2, np.float32)
        self.save({"n": 1, "p": variables(on(2), dict.fromkeys("abcde", ones)), "extra": 1})
        other = {"a": ones * 0, "b": np.zeros(4), "c": np.zeros(2, np.int32), "f": ones}
        state = {"n": 0, "p": variables(on(2), other) | {"e": ones}, "new": 0}
        with self.assertRaises(ValueError) as caught:
            self.manager(state).restore()
        self.assertCountEqual(
            str(caught.exception).splitlines()[1:-1],
            [
                "  p/b: float32[2] in the checkpoint, but float32[4] in the state",
                "  p/c: float32[2] in the checkpoint, but int32[2] in the state",
                "  p/d: in the checkpoint, but not in the state",
                "  p/e: float32[2] in the checkpoint, but a plain value in the state",
                "  p/f: in the state, but not in the checkpoint",
                "  new: in the state, but not in the checkpoint",
            ],
        )
        self.assertEqual((state["n"], state["p"]["a"].numpy().sum()), (0, 0))

    def test_a_dataset_that_refuses_its_position_leaves_all_as_it_was(self):
        def state(rows, value):
            strategy = on(2)
            batches = [distribute.Batches(np.arange(n), 2) for n in (8, rows)]
            first, second = map(strategy.experimental_distribute_dataset, batches)
            return {"w": variables(strategy, value), "first": first, "second": second}

        saved, other = state(8, 1.0), state(6, 0.0)
        both = zip(saved["first"], saved["second"], strict=True)
        next(both)
        self.save(saved)
        with self.assertRaisesRegex(ValueError, "rows would be skipped"):
            self.manager(other).restore()
        self.assertEqual((other["w"].numpy(), other["first"].get_state()["position"]), (0, 0))

    def test_what_cannot_be_saved_is_refused_at_once(self):
        class Model:
            def __call__(self):
                pass

        dataset = on(1).experimental_distribute_dataset([np.zeros(1)])
        for state, error, text in [
            ([1], TypeError, "must be a dict"),
            ({1: 1}, TypeError, "strings for keys"),
            ({}, ValueError, "state is empty"),
            ({"a": {"b": Model(), "c": 1}}, TypeError, "a/b, a Model"),
            ({"f": len}, TypeError, "Cannot save f"),
            ({"data": iter(dataset)}, TypeError, "not their iterators"),
            ({"a": {"b": dataset}, "a/b": 1}, ValueError, "have the path a/b"),
        ]:
            with self.subTest(text), self.assertRaisesRegex(error, text):
                self.manager(state)
        with self.assertRaisesRegex(TypeError, "Cannot save names, an array of"):
            self.manager({"names": np.array(["a"])}).save(1)

    def test_version_1_opens(self):
        shutil.copytree(VERSION_1, self.directory)
        strategy = on(3, distribute.LocalSGDStrategy, period=2)
        with strategy.scope():
            params = distribute.variables({"w": np.zeros((4, 3)), "b": jnp.zeros(3, jnp.bfloat16)})
            optimizer = distribute.Optimizer(optax.adam(0.1), params, accumulate=2, loss_scale=1.0)
            mean, stream = distribute.metrics.Mean(), distribute.RandomStream(0)
            key = distribute.Variable(jax.random.key(0))
        batches = distribute.Batches(np.arange(24), 6)
        data = strategy.experimental_distribute_dataset(batches)
        state = {"params": params, "optimizer": optimizer, "mean": mean, "stream": stream}
        state |= {"key": key, "data": data, "notes": None}
        self.assertEqual(self.manager(state).restore(), 1)
        self.assertAllEqual(params["w"].numpy(), np.arange(12).reshape(4, 3))
        self.assertEqual(params["b"].numpy().tolist(), [1, 2, 3])
        window = optimizer.variables["window"]
        self.assertEqual((window["batches"].numpy(), optimizer.loss_scale.numpy()), (1, 4))
        self.assertAllEqual(window["sums"]["w"].numpy(), np.full((4, 3), 60))
        self.assertEqual((mean.result(), mean.count()), (2.5, 6))
        self.assertAllEqual(distribute.read(stream.variables), {"seed": [0, 5], "position": [0, 6]})
        self.assertAllEqual(jax.random.key_data(key.value()), [0, 9])
        self.assertAllEqual(strategy.gather(next(iter(data)), 0), np.arange(6, 12))
        notes = state["notes"]
        self.assertAllEqual(notes.pop("table"), np.arange(100))
        self.assertEqual(notes, {"best": np.inf, "losses": [np.float32(0.5)], 1: ("a", None)})


class DamageTest(Case):
    def test_any_changed_or_missing_or_short_file_is_named(self):
        manager, weight = self.counter([10, 20])
        folder = self.directory / "step_20"
        files = sorted(filter(pathlib.Path.is_file, folder.rglob("*")))
        self.assertGreater(len(files), 5)
        harms = [lambda p: flip(p, p.stat().st_size // 2), os.unlink, lambda p: os.truncate(p, 3)]
        for path in files:
            for harm in harms:
                before = path.read_bytes()
                harm(path)
                with self.assertLogs("absl", "WARNING") as logs:
                    self.assertEqual(manager.restore(), 10)
                self.assertRegex(logs.output[-1], f"step_20: .*{path.name}")
                self.assertEqual(weight.numpy()[-1], 10)
                path.write_bytes(before)
        self.assertEqual(manager.restore(), 20)

    def test_a_run_goes_on_past_a_damaged_checkpoint(self):
        self.counter([10, 20, 30])
        for step in (20, 30):
            flip(data_file(self.directory / f"step_{step}"), 1000)
        manager, _ = self.counter([], max_to_keep=1)
        with self.assertLogs("absl", "WARNING"):
            self.assertEqual(manager.restore(), 10)
        manager.save(20)
        self.assertEqual(manager.restore(), 20)
        self.assertEqual(self.listing(), ["step_20", "step_20.set-aside", "step_30.set-aside"])

    def test_if_all_are_damaged_it_raises(self):
        manager, weight = self.counter([10, 20])
        lost = data_file(self.directory / "step_10")
        lost.unlink()
        for path in self.directory.glob("step_20/manifest.*"):
            path.unlink()
        text = f"(?s)step_20: manifest.json is missing.*step_10: .*{lost.name} is missing"
        with self.assertRaisesRegex(distribute.DamagedCheckpointError, text):
            manager.restore()
        self.assertEqual(weight.numpy()[0], 20)

    def test_a_half_written_checkpoint_does_not_count(self):
        self.directory.mkdir()
        (self.directory / "step_10.ab.partial").mkdir()
        manager, _ = self.counter([], max_to_keep=1)
        with self.assertLogs("absl", "WARNING"):
            self.assertIsNone(manager.restore())
        manager.save(10)
        manager.wait()
        shutil.copytree(self.directory / "step_10", self.directory / "step_20.cd.partial")
        with self.assertLogs("absl", "WARNING") as logs:
            self.assertEqual(manager.restore(), 10)
        self.assertIn("saving step 20 did not finish", logs.output[0])
        manager.save(20)
        manager.wait()
        self.assertEqual(self.listing(), ["step_20"])

    def test_a_newer_format_is_refused_and_not_passed_over(self):
        manager, _ = self.counter([1, 2])
        folder = self.directory / "step_2"
        data = json.dumps({"version": 99}).encode()
        (folder / "manifest.json").write_bytes(data)
        (folder / "manifest.crc32").write_text(f"{zlib.crc32(data):08x}\n")
        with self.assertRaisesRegex(ValueError, "format version 99.*Upgrade"):
            manager.restore()

    @parameterized.parameters("wait", "close", "restore", "save")
    def test_a_failed_save_is_raised_once_and_older_ones_survive(self, method):
        manager, _ = self.counter([1], max_to_keep=1)
        call = getattr(manager, method)
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with mock.patch.object(manifest, "write", side_effect=full):
            manager.save(2)
            with self.assertRaisesRegex(OSError, "Saving step 2 .* failed.*No space left"):
                call(3) if method == "save" else call()
        self.assertEqual(self.listing(), ["step_1"])
        manager.save(2)
        self.assertEqual(manager.restore(), 2)


class ManagerTest(Case):
    def test_a_save_holds_the_values_of_its_moment(self):
        weight = variables(on(2), np.ones(1 << 22, np.float32))
        add = distribute.function(lambda: weight.assign_add(1).value()[0])
        add()
        state = {"w": weight, "table": np.ones(1 << 20), "history": [1]}
        manager, go = self.manager(state), threading.Event()
        with mock.patch.object(manifest, "sync", side_effect=lambda _: go.wait()):
            manager.save(1)
            add(), add(), state["table"].fill(2), state["history"].append(2)
            self.assertEqual(manager.steps(), [])
            self.assertEqual(np.unique(weight.numpy()), [4])
            go.set()
            self.assertEqual(manager.restore(), 1)
        self.assertEqual(np.unique(weight.numpy()), [2])
        self.assertEqual((np.unique(state["table"]), state["history"]), ([1], [1]))

    def test_mirrored_copies_do_not_share_memory_after_a_restore(self):
        self.save({"w": variables(on(1), np.ones(1 << 16, np.float32))})
        weight = variables(on(4, distribute.MirroredStrategy), np.zeros(1 << 16, np.float32))
        self.manager({"w": weight}).restore()
        distribute.function(lambda: weight.assign_add(1))()
        self.assertEqual(np.unique(np.stack(dtensor.unpack(weight))), [2])

    def test_which_steps_are_saved_and_kept(self):
        state = {"n": 0}
        manager = self.manager(state)
        self.assertIsNone(manager.restore())
        self.assertFalse(self.directory.exists())
        self.directory.mkdir()
        (self.directory / "step_1_notes").mkdir()
        saved = [step for step in np.arange(1, 14) if manager.save(step, every=3)]
        state["n"] = 1
        manager.save(jnp.int32(12))
        state["n"] = 2
        self.assertEqual((saved, manager.restore(), state["n"]), ([3, 6, 9, 12], 12, 1))
        self.assertEqual(self.listing(), ["step_12", "step_1_notes", "step_6", "step_9"])
        with self.assertRaisesRegex(ValueError, "already holds step 12.*Call restore"):
            manager.save(7)
        with self.assertRaisesRegex(FileNotFoundError, r"no step 3. It has \[6, 9, 12\]"):
            manager.restore(3)
        self.assertEqual(manager.restore(6), 6)
        manager.save(7)
        manager.wait()
        self.assertEqual(manager.steps(), [6, 7])

    def test_mistakes_are_named(self):
        make = functools.partial(distribute.CheckpointManager, state={"n": 1})
        manager, _ = self.counter([1])
        file = self.create_tempfile().full_path
        for call, error, text in [
            (lambda: make("gs://bucket/run"), ValueError, "got the URL"),
            (lambda: make(self.directory, max_to_keep=0), ValueError, "at least 1, got 0"),
            (lambda: make(self.directory / "step_1").restore(), ValueError, "is one checkpoint"),
            (lambda: make(file).restore(), OSError, "Not a directory"),
            (lambda: manager.save(1.5), TypeError, "step must be an integer, got 1.5"),
            (lambda: manager.save(-1), ValueError, "step must be at least 0"),
            (distribute.function(lambda: manager.save(2)), RuntimeError, "Call it outside"),
        ]:
            with self.subTest(text), self.assertRaisesRegex(error, text):
                call()
        with (
            mock.patch.dict(sys.modules, {"orbax.checkpoint": None}),
            self.assertRaisesRegex(ImportError, r"pip install 'xla-distribute\[checkpoint\]'"),
        ):
            make(self.directory)

    def test_a_directory_with_an_odd_name_under_a_running_event_loop(self):
        self.directory = self.directory / "a b%20#?é" / "lr=0.1:x"

        async def cell():
            return self.counter([1])[0].restore()

        self.assertEqual(asyncio.run(cell()), 1)

    def test_sigterm_is_held_only_between_the_first_save_and_close(self):
        before = signal.getsignal(signal.SIGTERM)
        with distribute.CheckpointManager(self.directory, {"n": 1}) as manager:
            manager.restore()
            self.assertIs(signal.getsignal(signal.SIGTERM), before)
            manager.save(1, every=2)
            self.assertIsNot(signal.getsignal(signal.SIGTERM), before)
        self.assertIs(signal.getsignal(signal.SIGTERM), before)

    def test_saves_and_restores_leak_no_json(self):
        manager = self.manager({"w": variables(on(1), [1.0] * 20)}, max_to_keep=1)
        manager.save(1), manager.restore()
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        for step in range(2, 12):
            manager.save(step), manager.restore()
        gc.collect()
        where = tracemalloc.Filter(True, "*/tensorstore_utils.py")
        kept = tracemalloc.take_snapshot().filter_traces([where]).traces
        self.assertLess(len(kept), 800)  # Bounded caches keep some.

    def test_export_from_a_program(self):
        matrix = np.arange(8, dtype=np.float32).reshape(2, 4)
        tree = variables(on(4), {"layers": [{"w": matrix}], "b": jnp.ones((), jnp.bfloat16)})
        tree |= {"tied": tree["b"], "raw": matrix.T, "activation": jax.nn.relu}
        distribute.export_safetensors(tree, self.directory / "model", metadata={"format": "np"})
        tensors = safetensors.load_file(self.directory / "model")
        self.assertEqual(tensors["b"].dtype, jnp.bfloat16)
        self.assertAllEqual(tensors, {"layers.0.w": matrix, "b": 1, "tied": 1, "raw": matrix.T})
        with self.assertRaisesRegex(ValueError, "Two tensors would have the name a.b"):
            distribute.export_safetensors({"a": {"b": matrix}, "a.b": matrix}, self.directory / "x")
        self.assertEqual(self.listing(), ["model"])
        (self.directory / "other").touch()
        self.assertLen({path.stat().st_mode for path in self.directory.iterdir()}, 1)
