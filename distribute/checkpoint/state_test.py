"""All that a state holds comes back, or the restore says why not."""

import collections
import dataclasses
import datetime
import enum
import pathlib
import random
import shutil
import uuid
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from flax import struct
from flax.training import train_state

import distribute
from distribute import testing
from distribute.adapters.testdata import nnx_support

TESTDATA = pathlib.Path(__file__).parent / "testdata"
Phase = enum.Enum("Phase", "WARM MAIN")


class Table(dict):
    __getattr__ = dict.__getitem__


class Constant(dict):
    def clear(self):
        raise TypeError("It is frozen.")


@dataclasses.dataclass
class Progress:
    step: int = 0
    losses: list = dataclasses.field(default_factory=list)
    phase: Phase = Phase.WARM
    weights: Any = None


@dataclasses.dataclass
class Stopper:
    best: float = np.inf
    where: Any = pathlib.Path("none")
    spent: datetime.timedelta = datetime.timedelta()

    def __post_init__(self):
        self.seen, self.chance = [], np.random.default_rng(0)

    def __call__(self, loss):
        self.best, self.where, self.last = loss, pathlib.Path("best"), self.chance.random()
        self.spent += datetime.timedelta(1, 2, 3)
        self.seen.append(datetime.datetime(2000, 1, 2, tzinfo=datetime.UTC))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TreeStopper(Stopper):
    pass


@struct.dataclass
class Frozen:
    best: float
    weights: Any
    epoch: int = struct.field(pytree_node=False)


def variables(tree):
    with distribute.MirroredStrategy().scope():
        return distribute.variables(tree)


def named(value, *names):
    return variables({name: {"w": value, "b": value} for name in names})


class StateTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir(), "run")

    def save(self, state, change=lambda: None):
        with distribute.CheckpointManager(self.directory, state) as manager:
            change()
            manager.save(1)

    def restored(self, state):
        self.assertEqual(distribute.CheckpointManager(self.directory, state).restore(), 1)
        return state

    def test_a_metric_saved_in_32_bits_opens_under_x64(self):
        folder, strategy = self.shared_folder(), distribute.MirroredStrategy()
        with strategy.scope():
            narrow = distribute.metrics.Mean()
            with jax.enable_x64():
                wide = distribute.metrics.Mean()
        narrow.update(np.int32([2**24, 1]))
        with distribute.CheckpointManager(folder, {"mean": narrow}) as manager:
            manager.save(1)
        with jax.enable_x64():
            distribute.CheckpointManager(folder, {"mean": wide}).restore()
            wide.update(0.0)
        self.assertEqual(wide.result(), (2**24 + 1) / 3)

    @parameterized.parameters(
        (lambda: collections.defaultdict(list),), (collections.Counter,), (Table,)
    )
    def test_a_dict_subclass(self, make):
        saved, mixed = make(), make()
        saved["loss"], saved[3], mixed["w"], mixed["n"] = [2.0, 1.0], 4, variables(1.0), 5
        self.save({"own": saved, "inner": {"x": saved}, "mixed": mixed})
        own, mixed["w"], mixed["n"] = make(), variables(0.0), 0
        state = self.restored({"own": own, "inner": {}, "mixed": mixed})
        self.assertIs(state["own"], own)
        self.assertEqual([repr(own), repr(state["inner"]["x"])], [repr(saved)] * 2)
        self.assertIs(type(state["inner"]["x"]), type(saved))
        self.assertEqual((mixed["w"].numpy(), mixed["n"]), (1, 5))

    def test_attributes_frozen_dicts_and_masks(self):
        table = Table()
        table.best = 3
        self.save(
            {"table": table, "frozen": Constant(a=1), "masked": np.ma.array([1, 2], mask=[1, 0])}
        )
        state = self.restored({"table": Table(), "frozen": Constant(a=0), "masked": None})
        self.assertEqual((state["table"].best, state["frozen"]), (3, {"a": 1}))
        self.assertEqual(state["masked"].tolist(), [None, 2])

    def test_types_that_are_made_in_a_function(self):
        def make():
            return collections.defaultdict(lambda: collections.defaultdict(lambda: 7))

        pair, saved = collections.namedtuple("Pair", "a b"), make()
        saved["train"]["loss"] = [pair(1, 2)]
        self.save({"log": saved})
        log = self.restored({"log": make()})["log"]
        self.assertEqual((log["train"]["loss"][0].b, log["train"]["other"]), (2, 7))

    def test_dataclasses(self):
        rows = [Progress(1), {2, 3}, b"\xff", collections.deque([4], 2)]
        self.save(
            {
                "plain": Progress(7, rows, Phase.MAIN, variables(1.0)),
                "frozen": Frozen(0.9, variables(1.0), 3),
            }
        )
        plain = Progress(weights=variables(0.0))
        frozen = self.restored({"plain": plain, "frozen": Frozen(0, variables(0.0), 0)})["frozen"]
        self.assertEqual((plain.step, repr(plain.losses), plain.phase), (7, repr(rows), Phase.MAIN))
        self.assertEqual((frozen.best, frozen.epoch), (0.9, 3))
        self.assertEqual((plain.weights.numpy(), frozen.weights.numpy()), (1, 1))
        with self.assertRaisesRegex(TypeError, "Cannot save s/best, a list_iterator"):
            self.save({"s": Frozen(iter([]), None, 0)})

    @parameterized.parameters(Stopper, TreeStopper)
    def test_a_dataclass_that_is_called_comes_back_with_all_its_attributes(self, kind):
        saved, held = kind(), kind()
        self.save({"stopper": saved}, lambda: saved(0.5))
        self.restored({"stopper": held})
        self.assertEqual(vars(held).pop("chance").random(), vars(saved).pop("chance").random())
        self.assertEqual(vars(held), vars(saved))

    def test_a_constant_that_is_not_saved_must_not_change(self):
        stopper = Stopper(where=uuid.UUID(int=1))
        self.save({"s": stopper})
        with self.assertRaisesRegex(ValueError, "s/where: it has changed, and a UUID is not saved"):
            self.save({"s": stopper}, lambda: setattr(stopper, "where", uuid.UUID(int=2)))

    def test_nnx_objects_change_in_place(self):
        nnx = nnx_support.import_nnx()

        def make(seed):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
            model.raw = nnx.data(jnp.full(2, seed))
            optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
            return {"model": model, "optimizer": optimizer, "tied": model, "best": model}

        saved, held = make(1), make(2)
        saved["best"] = nnx.clone(saved["model"])
        saved["optimizer"].update(saved["model"], nnx.state(saved["best"], nnx.Param))
        self.save(saved)
        state = self.restored(dict(held))
        self.assertEqual([state[key] is held[key] for key in held], [True, True, True, False])
        state["optimizer"].update(held["model"], nnx.state(saved["best"], nnx.Param))
        saved["optimizer"].update(saved["model"], nnx.state(saved["best"], nnx.Param))
        self.assertAllEqual(jax.tree.leaves(state), jax.tree.leaves(saved))

    @parameterized.parameters(
        (lambda: variables(1.0), "a variable"),
        (distribute.metrics.Mean, "a variable"),
        (np.random.default_rng, "a generator"),
        (Progress, "a plain value"),
    )
    def test_what_a_restart_has_no_place_for_is_refused_at_the_save(self, make, kind):
        state = {"lazy": collections.defaultdict(make), "later": None}
        manager = distribute.CheckpointManager(self.directory, state)
        state["later"] = make()
        with self.assertRaisesRegex(ValueError, f"save later.*, {kind}.* Create it before then"):
            manager.save(1)
        self.assertIsNone(manager.restore())
        state["lazy"]["a"]
        with self.assertRaisesRegex(ValueError, f"save lazy/a.*, {kind}"):
            manager.save(1)
        self.assertEmpty(manager.steps())
        manager.close()

    def test_variables_that_the_run_added_are_not_lost_by_a_job_that_saves(self):
        state = {"w": variables(1.0)}
        self.save(state, lambda: state.update(average=variables(2.0)))
        state = {"w": variables(0.0)}
        with distribute.CheckpointManager(self.directory, state) as manager:
            manager.restore()
            state["average"] = variables(0.0)
            with self.assertRaisesRegex(ValueError, r"added the keys \['average'\] as it went"):
                manager.save(2, every=100)
            manager.restore()
            self.assertTrue(manager.save(2))
        self.assertEqual(state["average"].numpy(), 2)

    def test_a_generator_spawns_no_child_twice(self):
        saved = np.random.default_rng()
        saved.spawn(2)
        self.save({"g": saved})
        restored = self.restored({"g": np.random.default_rng()})["g"]
        self.assertEqual(restored.spawn(1)[0].random(), saved.spawn(1)[0].random())

    def test_a_train_state(self):
        def make(value, depth=2):
            params = {f"layer_{i}": jnp.full(2, value) for i in range(depth)}
            return train_state.TrainState.create(apply_fn=len, params=params, tx=optax.adam(1))

        self.save({"s": make(1.0).replace(step=5)})
        state = self.restored({"s": make(0.0)})["s"]
        self.assertEqual((state.step, state.params["layer_1"].tolist()), (5, [1, 1]))
        with self.assertRaisesRegex(ValueError, "s/params: 2 arrays in the checkpoint, but 3"):
            self.restored({"s": make(0.0, 3)})

    def test_keys_that_the_code_or_the_run_adds_or_removes(self):
        state = {"meta": {"a": 1, "todo": 1}, "mixed": {"w": variables(1.0)}}

        def run():
            del state["meta"]["todo"]
            state["meta"]["later"] = state["mixed"][2] = state["best"] = 3

        self.save(state, run)
        state = {"meta": {"a": 0, "todo": 1, "new": 5}, "mixed": {"w": variables(0.0)}}
        manager = distribute.CheckpointManager(self.directory, state)
        for _ in range(2):
            manager.restore()
            self.assertEqual(state["meta"], {"a": 1, "later": 3, "new": 5})
            self.assertEqual((state["mixed"][2], state["best"]), (3, 3))
            state["meta"]["after the checkpoint"] = 1
        self.assertEqual(list(self.restored({"meta": {}})), ["meta"])

    def test_inner_containers_change_in_place_even_if_shared(self):
        self.save({"log": {"a": [1], "b": [2], "c": [1]}})
        shared = []
        log = self.restored({"log": dict.fromkeys("abc", shared)})["log"]
        self.assertEqual(log, {"a": [1], "b": [2], "c": [1]})
        self.assertEqual([x is shared for x in log.values()], [True, False, True])

    def test_generators(self):
        def make(seed):
            kinds = np.random.RandomState, np.random.default_rng, random.Random
            return [kind(seed) for kind in kinds]

        self.save({"all": make(1)})
        restored = self.restored({"all": make(2)})["all"]
        self.assertEqual([x.random() for x in restored], [x.random() for x in make(1)])

    def test_a_subtree(self):
        self.save({"params": named(1.0, "embed", "trunk", "head")})
        for state in [
            {"params": named(0.0, "trunk")},
            {f"params/{name}": tree for name, tree in named(0.0, "embed", "trunk").items()},
        ]:
            for leaf in distribute.read(self.restored(state)).values():
                self.assertEqual(leaf.get("trunk", leaf), {"w": 1, "b": 1})
        with self.assertRaisesRegex(ValueError, "params/trunk/b: in the checkpoint, but not"):
            self.restored({"params/trunk": variables({"w": 0.0, "c": 0.0})})

    @parameterized.parameters(
        (["Dense_0", "Dense_1"], ["Dense_0"]),
        (["block", "block_1"], ["block"]),
        (["first", "middle", "last"], ["first", "last"]),
    )
    def test_a_model_of_another_depth_is_refused(self, deep, shallow):
        self.save({"p": named(1.0, *deep), "list": variables([1.0, 1.0])})
        for state in [{"p": named(0.0, *shallow)}, {"list": variables([0.0])}]:
            with self.assertRaisesRegex(ValueError, "in the checkpoint, but not in the state"):
                self.restored(state)

    def test_records_and_defaultdicts_of_version_1_open(self):
        shutil.copytree(TESTDATA / "version_1_records", self.directory)
        state = {"s": Frozen(0.0, {"w": variables(0.0), "raw": np.zeros(2)}, 0)}
        state["history"] = collections.defaultdict(list)
        with self.assertLogs("absl", "WARNING") as logs:
            self.restored(state)
        self.assertIn("lacks ['s/best', 's/epoch']", logs.output[0])
        self.assertAllEqual(distribute.read(state["s"].weights), {"w": 1, "raw": [1, 1]})
        self.assertEqual(state["history"], {"loss": [2.0, 1.0]})

    def test_version_2_opens(self):
        shutil.copytree(TESTDATA / "version_2", self.directory)
        state = {"s": Frozen(0.0, variables(np.zeros(4)), 0), "log": {"todo": 1}}
        with self.assertRaisesRegex(ValueError, "key: differs among the 2 workers that saved it"):
            self.restored(state | {"key": None})
        self.restored(state)
        self.assertEqual((state["s"].best, state["s"].epoch), (0.5, 3))
        self.assertAllEqual(state["s"].weights.numpy(), np.arange(4))
        expected = {
            "losses": collections.defaultdict(list, a=[1]),
            "last": collections.deque([2], 3),
        }
        self.assertEqual(repr(state["log"]), repr(expected))
