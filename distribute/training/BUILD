load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")

package(default_visibility = ["//distribute:above_dtensor"])

py_library(
    name = "accumulation",
    srcs = ["accumulation.py"],
    deps = [
        ":losses",
        ":weights",
        "//distribute:enums",
        "//distribute:variable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "hyperparameters",
    srcs = ["hyperparameters.py"],
    deps = [
        "//distribute:variable",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "layers",
    srcs = ["layers.py"],
    deps = [
        "//distribute:trees",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "loss_scale",
    srcs = ["loss_scale.py"],
    deps = [
        "//distribute:strategy",
        "//distribute:variable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "losses",
    srcs = ["losses.py"],
    deps = [
        "//distribute:combining",
        "//distribute:weighting",
        "//third_party/py/jax",
        "//xla_py/collectives:ops",
        "//xla_py/rows:copies",
    ],
)

py_library(
    name = "optimizer",
    srcs = ["optimizer.py"],
    deps = [
        ":accumulation",
        ":hyperparameters",
        ":loss_scale",
        ":weights",
        "//distribute:arguments",
        "//distribute:combining",
        "//distribute:enums",
        "//distribute:scopes",
        "//distribute:trees",
        "//distribute:variable",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
        "//xla_py/collectives:ops",
        "//xla_py/replicas:partition",
        "//xla_py/tracing:compiled_function",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "random_stream",
    srcs = ["random_stream.py"],
    deps = [
        "//distribute:combining",
        "//distribute:context",
        "//distribute:variable",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "statistics",
    srcs = ["statistics.py"],
    deps = [
        "//distribute:combining",
        "//distribute:scopes",
        "//third_party/py/jax",
        "//xla_py/rows:graph",
    ],
)

py_library(
    name = "weights",
    srcs = ["weights.py"],
    deps = [
        "//distribute:trees",
        "//distribute:variable",
        "//distribute/dtensor:arrays",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//xla_py/tracing:compiled_function",
    ],
)

dtensor_test(
    name = "optimizer_test",
    srcs = ["optimizer_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":loss_scale",
        ":losses",
        ":optimizer",
        "//distribute:context",
        "//distribute:functions",
        "//distribute:trees",
        "//distribute:variable",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

dtensor_test(
    name = "same_answer_test",
    srcs = ["same_answer_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 4,
    deps = [
        ":losses",
        ":optimizer",
        ":random_stream",
        ":statistics",
        "//distribute:functions",
        "//distribute:trees",
        "//distribute/input:batches",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

dtensor_test(
    name = "shares_test",
    srcs = ["shares_test.py"],
    devices = 3,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        "//distribute",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)
