load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")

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
    name = "datasets",
    srcs = ["datasets.py"],
    deps = [
        ":batches",
        ":sources",
        ":steps",
        "//distribute/dtensor:agreement",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py:prefetch",
        "//xla_py/cluster:job",
        "//xla_py/cluster:profile",
        "//xla_py/collectives:group",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "sources",
    srcs = ["sources.py"],
    deps = [
        ":batches",
        ":steps",
        "//distribute/dtensor:host_batch",
        "//third_party/py/numpy",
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

dtensor_test(
    name = "datasets_test",
    srcs = ["datasets_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 3,
    disable_tfrt = ALL_BACKENDS,
    deps = [
        ":batches",
        ":datasets",
        "//distribute/strategies:mirrored",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "workers_test",
    srcs = ["workers_test.py"],
    disable = ["tpu"],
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
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)
