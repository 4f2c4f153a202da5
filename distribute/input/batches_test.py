"""Tables as sources, and the randomness of a transform."""

import copy

import datasets
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
from absl.testing import parameterized

from distribute import testing
from distribute.input.batches import Batches
from distribute.strategies.mirrored import MirroredStrategy

A, B = np.arange(5), np.arange(5) / 2
MATRIX = np.stack([A, B], 1)
CUBE = np.arange(20).reshape(5, 2, 2)


def frame(**columns):
    return pd.DataFrame(columns, index=[9, 3, 0, 1, 7])


def distributed(source):
    strategy = MirroredStrategy(jax.devices()[:1])
    batches = [strategy.gather(x, 0) for x in strategy.experimental_distribute_dataset(source)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


class BatchesTest(testing.TestCase):
    @parameterized.named_parameters(
        ("frame", lambda: frame(a=A, b=B), MATRIX),
        ("table", lambda: pa.table({"a": A, "b": B}), MATRIX),
        ("record_batch", lambda: pa.record_batch({"a": A, "b": B}), MATRIX),
        ("square_table", lambda: pa.table({str(i): A + 5 * i for i in A}), A[:, None] + 5 * A),
        ("frame_with_flags", lambda: frame(a=A > 2, b=B), np.stack([A > 2, B], 1)),
        ("table_with_flags", lambda: pa.table({"a": A > 2, "b": B}), np.stack([A > 2, B], 1)),
        ("series", lambda: frame(a=A)["a"], A),
        ("arrow_series", lambda: frame(a=A)["a"].astype("int64[pyarrow]"), A),
        ("chunks", lambda: pa.chunked_array([A[:2], A[2:]]), A),
        ("flags", lambda: pa.array(A > 2), A > 2),
        ("categories", lambda: pa.array(A % 2 + 7).dictionary_encode(), A % 2 + 7),
        ("series_of_vectors", lambda: frame(a=list(MATRIX))["a"], MATRIX),
        ("column_of_matrices", lambda: pa.chunked_array([CUBE.tolist()]), CUBE),
    )
    def test_tables_and_columns_give_their_rows(self, make, expected):
        order = np.concatenate(list(Batches(A, 2, shuffle=True)))
        shuffled = Batches({"x": make()}, 2, shuffle=True)
        self.assertAllEqual(distributed(shuffled), {"x": expected[order]})
        self.assertAllEqual(distributed(Batches(make(), 2)), expected)
        self.assertAllEqual(distributed([make()[:3], make()[3:]]), expected)
        self.assertRaisesRegex(TypeError, "distribute.Batches", distributed, make())

    @parameterized.parameters(None, "numpy", "jax")
    def test_hugging_face(self, kind):
        source = datasets.Dataset.from_dict({"a": A, "x": MATRIX}).select([4, 0, 2])
        source, expected = source.with_format(kind), {"a": A[[4, 0, 2]], "x": MATRIX[[4, 0, 2]]}
        self.assertAllEqual(distributed(Batches(source, 2)), expected)
        self.assertAllEqual(distributed(Batches({k: source[k] for k in "ax"}, 2)), expected)
        self.assertAllEqual(distributed(source.iter(2)), expected)

    def test_text_reaches_the_transform(self):
        words = ["a", "bb", "ccc"]
        for source in pd.Series(words), pa.chunked_array([words]):
            lengths = Batches(source, 2, transform=lambda batch: list(map(len, batch)))
            self.assertAllEqual(distributed(lengths), [1, 2, 3])
        source = datasets.Dataset.from_dict({"text": words})
        lengths = Batches(source, 2, transform=lambda batch: list(map(len, batch["text"])))
        self.assertAllEqual(distributed(lengths), [1, 2, 3])

    def test_a_rows_randomness_depends_on_the_seed_the_epoch_and_the_row_alone(self):
        def epochs(size, **settings):
            batches = Batches(A, size, transform=draw, **settings)
            return [dict(np.concatenate(list(batches)).tolist()) for _ in range(2)]

        def draw(ids, generators):
            return np.stack([ids, [generator.random() for generator in generators]], 1)

        self.assertEqual(epochs(2), epochs(3, shuffle=True))
        self.assertLen({x for epoch in epochs(2) + epochs(2, seed=1) for x in epoch.values()}, 20)

    def test_it_can_be_copied(self):
        self.assertAllEqual(distributed(copy.deepcopy(Batches(A, 2))), A)
