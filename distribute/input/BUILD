load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//distribute:above_dtensor"])

py_library(
    name = "batches",
    srcs = ["batches.py"],
    deps = [
        "//distribute:arguments",
        "//distribute/dtensor:host_batch",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "callers",
    srcs = ["callers.py"],
)

py_library(
    name = "datasets",
    srcs = ["datasets.py"],
    deps = [
        ":batches",
        ":callers",
        ":position",
        ":sources",
        "//distribute/dtensor:agreement",
        "//distribute/dtensor:host_batch",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
        "//xla_py/cluster:profile",
        "//xla_py/collectives:group",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "own_state",
    srcs = ["own_state.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "position",
    srcs = ["position.py"],
    deps = [
        ":callers",
        ":sources",
        ":steps",
        "//xla_py:prefetch",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "samples",
    srcs = ["samples.py"],
    deps = [
        ":batches",
        "//distribute/dtensor:agreement",
        "//distribute/dtensor:host_batch",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "sources",
    srcs = ["sources.py"],
    deps = [
        ":batches",
        ":samples",
        ":steps",
        ":streams",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
        "//xla_py/cluster:store",
        "//xla_py/collectives:group",
    ],
)

py_library(
    name = "steps",
    srcs = ["steps.py"],
    deps = [
        "//distribute:encoding",
        "//distribute:values",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:store",
        "//xla_py/collectives:group",
        "//xla_py/replicas:pieces",
    ],
)

py_library(
    name = "streams",
    srcs = ["streams.py"],
    deps = [
        ":own_state",
        "//distribute/dtensor:host_batch",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "batches_test",
    deps = [
        ":batches",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/datasets",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/pandas",
        "//third_party/py/pyarrow",
    ],
)

dtensor_test(
    name = "datasets_test",
    srcs = ["datasets_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 3,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":batches",
        ":datasets",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "position_test",
    devices = 3,
    deps = [
        ":batches",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "streams_test",
    deps = [
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/datasets",
        "//third_party/py/grain",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "workers_test",
    srcs = ["workers_test.py"],
    disable = {"tpu": "one process owns a host's TPUs"},
    workers = 2,
    deps = [
        ":batches",
        "//distribute:functions",
        "//distribute:trees",
        "//distribute/strategies:multi_worker_mirrored",
        "//distribute/testing",
        "//distribute/training:losses",
        "//distribute/training:optimizer",
        "//third_party/py/absl_py",
        "//third_party/py/datasets",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)
