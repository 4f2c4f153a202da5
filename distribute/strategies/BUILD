load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")

package(default_visibility = ["//distribute:above_dtensor"])

py_library(
    name = "contract",
    testonly = True,
    srcs = ["contract.py"],
    deps = [
        "//distribute",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "fully_sharded",
    srcs = ["fully_sharded.py"],
    deps = [
        "//distribute:strategy",
        "//distribute/cluster:resolver",
        "//distribute/dtensor:layout",
        "//distribute/dtensor:mesh",
    ],
)

py_library(
    name = "local_sgd",
    srcs = ["local_sgd.py"],
    deps = [
        "//distribute:arguments",
        "//distribute:strategy",
        "//distribute/cluster:resolver",
        "//distribute/dtensor:layout",
        "//distribute/dtensor:mesh",
        "//third_party/py/jax",
        "//third_party/py/optax",
        "//xla_py/collectives",
    ],
)

py_library(
    name = "mirrored",
    srcs = ["mirrored.py"],
    deps = [
        "//distribute:strategy",
        "//distribute/dtensor:device_names",
        "//distribute/dtensor:mesh",
    ],
)

py_library(
    name = "multi_worker_mirrored",
    srcs = ["multi_worker_mirrored.py"],
    deps = [
        ":mirrored",
        "//distribute:strategy",
        "//distribute/cluster:resolver",
        "//distribute/dtensor:dvariable",
        "//distribute/dtensor:layout",
        "//distribute/dtensor:mesh",
    ],
)

py_library(
    name = "one_device",
    srcs = ["one_device.py"],
    deps = [
        "//distribute:strategy",
        "//distribute/dtensor:device_names",
        "//distribute/dtensor:mesh",
    ],
)

dtensor_test(
    name = "fully_sharded_conformance_test",
    srcs = ["fully_sharded_conformance_test.py"],
    devices = 2,
    disable = {"tpu": "one process owns a host's TPUs"},
    workers = 2,
    deps = [
        ":fully_sharded",
        "//distribute/dtensor",
        "//distribute/testing",
        "//distribute/testing/parity:regression",
    ],
)

dtensor_test(
    name = "fully_sharded_test",
    srcs = ["fully_sharded_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    env = {"DISTRIBUTE_TEST_QUICK_COMPILE": "0"},
    deps = [
        ":fully_sharded",
        "//distribute:context",
        "//distribute:functions",
        "//distribute:trees",
        "//distribute/dtensor",
        "//distribute/input:batches",
        "//distribute/testing",
        "//distribute/testing/parity:regression",
        "//distribute/training:layers",
        "//distribute/training:losses",
        "//distribute/training:optimizer",
        "//distribute/training:random_stream",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
        "//xla_py/compiler:hlo",
    ],
)

dtensor_test(
    name = "local_sgd_test",
    srcs = ["local_sgd_test.py"],
    disable = {"tpu": "one process owns a host's TPUs"},
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    env = {"DISTRIBUTE_TEST_QUICK_COMPILE": "0"},
    workers = 2,
    deps = [
        ":local_sgd",
        "//distribute:functions",
        "//distribute:trees",
        "//distribute/testing",
        "//distribute/training:optimizer",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

dtensor_test(
    name = "mirrored_strategy_test",
    srcs = ["mirrored_strategy_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v3_2x2",
    ],
    devices = 2,
    deps = [
        ":contract",
        "//distribute",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "multi_worker_conformance_test",
    srcs = ["multi_worker_conformance_test.py"],
    devices = 2,
    disable = {"tpu": "one process owns a host's TPUs"},
    workers = 2,
    deps = [
        ":multi_worker_mirrored",
        "//distribute/testing",
    ],
)

dtensor_test(
    name = "multi_worker_mirrored_strategy_test",
    srcs = ["multi_worker_mirrored_strategy_test.py"],
    devices = 4,
    disable = {"tpu": "one process owns a host's TPUs"},
    workers = 2,
    deps = [
        ":contract",
        "//distribute",
        "//distribute/cluster:dtensor_env",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

dtensor_test(
    name = "one_process_conformance_test",
    size = "large",
    srcs = ["one_process_conformance_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":mirrored",
        ":one_device",
        "//distribute/testing",
        "//third_party/py/jax",
    ],
)

[
    dtensor_test(
        name = "plain_jax_{}_test".format(name),
        srcs = ["plain_jax_test.py"],
        devices = devices,
        disable = {} if workers * devices == 1 else {
            "gpu": "varies the number of CPU devices",
            "tpu": "varies the number of CPU devices",
        },
        disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
        env = {"DISTRIBUTE_TEST_QUICK_COMPILE": "0"},
        workers = workers,
        deps = [
            ":multi_worker_mirrored",
            "//distribute:functions",
            "//distribute:trees",
            "//distribute/input:batches",
            "//distribute/testing",
            "//distribute/training:losses",
            "//distribute/training:optimizer",
            "//third_party/py/jax",
            "//third_party/py/numpy",
            "//third_party/py/optax",
        ],
    )
    for name, workers, devices in [
        ("one_device", 1, 1),
        ("four_devices", 1, 4),
        ("two_workers", 2, 1),
        ("two_by_two", 2, 2),
    ]
]
