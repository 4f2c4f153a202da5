import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from xla_py.linalg import checks, decompositions

eigh = decompositions.eigh
svd = functools.partial(decompositions.svd, full_matrices=False)


def solve(a):
    return decompositions.lu_solve(decompositions.lu_factor(a), a.mT[..., :1] ** 2)


CASES = [
    ("lu_square", decompositions.lu, (3, 3)),
    ("lu_tall", functools.partial(decompositions.lu, permute_l=True), (5, 3)),
    ("lu_wide", decompositions.lu, (2, 4)),
    ("lu_solve", solve, (3, 3)),
    ("eigh", eigh, (3, 3)),
    ("eigh_of_a_triangle", functools.partial(eigh, UPLO="U", symmetrize_input=False), (3, 3)),
    ("svd_tall", svd, (5, 3)),
    ("svd_square", svd, (3, 3)),
    ("svd_wide", svd, (2, 4)),
    ("svd_hermitian", functools.partial(svd, hermitian=True), (3, 3)),
    ("singular_values", functools.partial(decompositions.svd, compute_uv=False), (4, 3)),
]


def scalar(function):
    def loss(a):
        parts = jax.tree.leaves(function(a))
        return sum((x * checks.gaussian(x.shape, x.dtype, seed=5)).real.sum() for x in parts)

    return loss


class DerivativesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @parameterized.named_parameters(CASES)
    def test_two_derivatives_match_finite_differences(self, function, shape):
        a, direction = checks.gaussian((2, 2, *shape), "complex128")
        step = 1e-6
        evaluate = jax.jit(
            lambda a: jax.jvp(jax.value_and_grad(scalar(function)), [a], [direction])
        )
        (_, gradient), (slope, curvature) = evaluate(a)
        ahead, behind = evaluate(a + step * direction)[0], evaluate(a - step * direction)[0]
        np.testing.assert_allclose(slope, (ahead[0] - behind[0]) / (2 * step), rtol=1e-6)
        np.testing.assert_allclose((gradient * direction).real.sum(), slope, rtol=1e-10)
        np.testing.assert_allclose(curvature, (ahead[1] - behind[1]) / (2 * step), 1e-5, 1e-6)

    @parameterized.parameters("lu", "eigh", "svd")
    def test_vmap_of_grad_over_an_inner_axis(self, name):
        a = checks.gaussian((3, 4, 3), "float64")
        gradient = jax.jit(jax.grad(scalar(getattr(decompositions, name))))
        each = np.stack([gradient(a[:, i]) for i in range(4)])
        np.testing.assert_allclose(jax.vmap(gradient, in_axes=1)(a), each, rtol=1e-9, atol=1e-12)

    def test_repeated_values_have_a_gradient(self):
        trace = jax.grad(lambda a: decompositions.eigh(a).eigenvalues.sum())
        nuclear_norm = jax.grad(lambda a: decompositions.svd(a).S.sum())
        np.testing.assert_allclose(trace(jnp.eye(3)), np.eye(3))
        np.testing.assert_allclose(nuclear_norm(jnp.eye(3)), np.eye(3))

    def test_svd_gradient_of_a_matrix_whose_squares_overflow(self):
        a = checks.gaussian((3, 3), "float32")
        gradient = jax.jit(jax.grad(scalar(lambda a: decompositions.svd(a).U)))
        np.testing.assert_allclose(gradient(a * 1e25) * 1e25, gradient(a), rtol=1e-3)

    def test_full_rectangular_svd_is_refused(self):
        with self.assertRaisesRegex(NotImplementedError, "full_matrices=False"):
            jax.grad(lambda a: decompositions.svd(a).U.sum())(jnp.ones((3, 2)))
