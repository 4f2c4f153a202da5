load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = [":above_dtensor"])

# Imports point one way: strategies, then distribute.dtensor, then xla_py.
package_group(
    name = "outside_xla_py",
    packages = [
        "-//xla_py/...",
        "//...",
    ],
)

package_group(
    name = "above_dtensor",
    packages = [
        "-//distribute/dtensor/...",
        "-//xla_py/...",
        "//...",
    ],
)

py_library(
    name = "distribute",
    srcs = ["__init__.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":context",
        ":enums",
        ":extended",
        ":functions",
        ":metrics",
        ":replica_context",
        ":strategy",
        ":trees",
        ":values",
        ":variable",
        "//distribute/checkpoint:export",
        "//distribute/checkpoint:manager",
        "//distribute/checkpoint:manifest",
        "//distribute/cluster",
        "//distribute/dtensor",
        "//distribute/input:batches",
        "//distribute/input:datasets",
        "//distribute/strategies:fully_sharded",
        "//distribute/strategies:local_sgd",
        "//distribute/strategies:mirrored",
        "//distribute/strategies:multi_worker_mirrored",
        "//distribute/strategies:one_device",
        "//distribute/training:layers",
        "//distribute/training:losses",
        "//distribute/training:optimizer",
        "//distribute/training:random_stream",
        "//distribute/training:statistics",
        "//third_party/py/lazy_loader",
    ],
)

py_library(
    name = "arguments",
    srcs = ["arguments.py"],
    deps = [
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "combining",
    srcs = ["combining.py"],
    deps = [
        ":enums",
        "//third_party/py/jax",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "context",
    srcs = ["context.py"],
    deps = [
        ":replica_context",
        ":scopes",
        ":strategy",
        "//distribute/dtensor:device_names",
        "//distribute/dtensor:mesh",
    ],
)

py_library(
    name = "encoding",
    srcs = ["encoding.py"],
    deps = [
        "//distribute/dtensor:agreement",
        "//distribute/dtensor:mesh",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "enums",
    srcs = ["enums.py"],
)

py_library(
    name = "extended",
    srcs = ["extended.py"],
    deps = [
        ":enums",
        ":scopes",
        "//distribute/dtensor:arrays",
        "//distribute/dtensor:dvariable",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "functions",
    srcs = ["functions.py"],
    deps = ["//xla_py/tracing:compiled_function"],
)

py_library(
    name = "layout_table",
    srcs = ["layout_table.py"],
    deps = [
        ":tables",
        "//distribute/dtensor:dvariable",
    ],
)

py_library(
    name = "metrics",
    srcs = ["metrics.py"],
    deps = [
        ":combining",
        ":context",
        ":variable",
        ":weighting",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:cells",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "replica_context",
    srcs = ["replica_context.py"],
    deps = [
        ":combining",
        ":enums",
        ":scopes",
        "//third_party/py/jax",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "running",
    srcs = ["running.py"],
    deps = [
        ":combining",
        ":enums",
        ":replica_context",
        ":values",
        "//distribute/dtensor:agreement",
        "//distribute/dtensor:host_batch",
        "//distribute/dtensor:mesh",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:group",
        "//xla_py/replicas:runner",
        "//xla_py/tracing:compiled_function",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "scopes",
    srcs = ["scopes.py"],
    deps = ["//xla_py/tracing:frames"],
)

py_library(
    name = "strategy",
    srcs = ["strategy.py"],
    deps = [
        ":arguments",
        ":combining",
        ":encoding",
        ":enums",
        ":extended",
        ":layout_table",
        ":running",
        ":scopes",
        ":values",
        "//distribute/cluster:bootstrap",
        "//distribute/cluster:resolver",
        "//distribute/dtensor:agreement",
        "//distribute/dtensor:device_names",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//distribute/dtensor:mesh",
        "//distribute/input:datasets",
        "//third_party/py/jax",
        "//xla_py:tuning",
        "//xla_py/cluster:job",
        "//xla_py/cluster:profile",
        "//xla_py/collectives:group",
        "//xla_py/collectives:ops",
        "//xla_py/compiler:cache",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "tables",
    srcs = ["tables.py"],
)

py_library(
    name = "trees",
    srcs = ["trees.py"],
    deps = [
        ":context",
        ":strategy",
        ":variable",
        "//distribute/dtensor:arrays",
        "//distribute/dtensor:dvariable",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:compiled_function",
    ],
)

py_library(
    name = "values",
    srcs = ["values.py"],
    deps = [
        "//distribute/dtensor:agreement",
        "//distribute/dtensor:arrays",
        "//distribute/dtensor:host_batch",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
        "//xla_py/collectives:group",
        "//xla_py/replicas:pieces",
        "//xla_py/tracing:compiled_function",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "weighting",
    srcs = ["weighting.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "variable",
    srcs = ["variable.py"],
    deps = [
        ":combining",
        ":context",
        ":enums",
        ":running",
        ":scopes",
        ":strategy",
        ":values",
        "//distribute/dtensor:arrays",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:group",
        "//xla_py/collectives:ops",
        "//xla_py/replicas:pieces",
        "//xla_py/tracing:cells",
        "//xla_py/tracing:compiled_function",
        "//xla_py/tracing:frames",
    ],
)

dtensor_test(
    name = "dtensor_util_test",
    srcs = ["dtensor_util_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 2,
    deps = [
        ":distribute",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "metrics_test",
    srcs = ["metrics_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 3,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    env = {"DISTRIBUTE_TEST_QUICK_COMPILE": "0"},
    deps = [
        ":functions",
        ":metrics",
        "//distribute/input:batches",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "public_names_test",
    size = "small",
    deps = [
        ":distribute",
        ":metrics",
        "//distribute/cluster",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/pytest",
        "//xla_py",
        "//xla_py/collectives",
        "//xla_py/linalg",
    ],
)

dtensor_test(
    name = "strategy_test",
    srcs = ["strategy_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 2,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":distribute",
        "//distribute/testing",
        "//distribute/testing/parity:compiles",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

dtensor_test(
    name = "tensorflow_cases_test",
    srcs = ["tensorflow_cases_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    data = ["testdata/tensorflow_cases.json"],
    devices = 4,
    deps = [
        ":distribute",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "variable_test",
    srcs = ["variable_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 3,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":functions",
        ":trees",
        ":variable",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "random_steps_test",
    srcs = ["random_steps_test.py"],
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":distribute",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)
