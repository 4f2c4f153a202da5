load("//:build_defs.bzl", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//:__subpackages__"])

py_library(
    name = "constants",
    srcs = ["constants.py"],
    deps = [
        ":flow",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "degrees",
    srcs = ["degrees.py"],
    deps = [
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "factoring",
    srcs = ["factoring.py"],
    deps = [
        "//xla_py/collectives:ops",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "flow",
    srcs = ["flow.py"],
    deps = [
        "//xla_py/collectives:ops",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "lockstep",
    srcs = ["lockstep.py"],
    deps = [
        ":flow",
        ":schedule",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/collectives:transport",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "partition",
    srcs = ["partition.py"],
    deps = [
        "//third_party/py/jax",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "pieces",
    srcs = ["pieces.py"],
    deps = [
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "program",
    srcs = ["program.py"],
    deps = [
        ":constants",
        ":degrees",
        ":factoring",
        ":flow",
        ":lockstep",
        ":pieces",
        ":schedule",
        ":shares",
        ":streaming",
        ":swapping",
        ":variants",
        "//third_party/py/jax",
        "//xla_py/collectives:group",
        "//xla_py/collectives:ops",
        "//xla_py/native:loader",
        "//xla_py/tracing:cells",
        "//xla_py/tracing:executable",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:jaxprs",
        "//xla_py/tracing:placement",
        "//xla_py/tracing:staging",
    ],
)

py_library(
    name = "runner",
    srcs = ["runner.py"],
    deps = [
        ":pieces",
        ":program",
        ":variants",
        "//xla_py/collectives:group",
        "//xla_py/rows:copies",
        "//xla_py/tracing:cells",
        "//xla_py/tracing:executable",
        "//xla_py/tracing:fingerprint",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
        "//xla_py/tracing:staging",
    ],
)

py_library(
    name = "schedule",
    srcs = ["schedule.py"],
    deps = [
        ":flow",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "shares",
    srcs = ["shares.py"],
    deps = [
        ":degrees",
        ":flow",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "streaming",
    srcs = ["streaming.py"],
    deps = [
        "//third_party/py/jax",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "swapping",
    srcs = ["swapping.py"],
    deps = [
        "//third_party/py/jax",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "variants",
    srcs = ["variants.py"],
    deps = [
        ":pieces",
        "//third_party/py/jax",
        "//xla_py/collectives:constant_sums",
        "//xla_py/collectives:group",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:jaxprs",
        "//xla_py/tracing:placement",
        "//xla_py/tracing:staging",
    ],
)

dtensor_test(
    name = "lockstep_test",
    srcs = ["lockstep_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 3,
    deps = [
        ":pieces",
        ":runner",
        "//distribute/testing:backends",
        "//distribute/testing:case",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:group",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:placement",
    ],
)

dtensor_test(
    name = "factoring_test",
    srcs = ["factoring_test.py"],
    additional_backends = ["2gpus"],
    devices = 2,
    deps = [
        ":pieces",
        ":runner",
        "//distribute/testing:backends",
        "//distribute/testing:case",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:group",
        "//xla_py/collectives:ops",
        "//xla_py/compiler:hlo",
        "//xla_py/tracing:compiled_function",
        "//xla_py/tracing:placement",
    ],
)

cpu_test(
    name = "swapping_test",
    size = "small",
    deps = [
        ":swapping",
        "//distribute/testing:case",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)
