load("//:build_defs.bzl", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//:__subpackages__"])

py_library(
    name = "collectives",
    srcs = ["__init__.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":ops",
        "//third_party/py/lazy_loader",
    ],
)

py_library(
    name = "constant_sums",
    srcs = ["constant_sums.py"],
    deps = [
        ":ops",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "group",
    srcs = ["group.py"],
    deps = [
        ":segments",
        ":shared_memory",
        ":transport",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:executable",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "ops",
    srcs = ["ops.py"],
    deps = [
        "//third_party/py/jax",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "segments",
    srcs = ["segments.py"],
    data = ["//xla_py/native/collectives"],
    deps = [
        "//xla_py/cluster:job",
        "//xla_py/native:loader",
    ],
)

py_library(
    name = "shared_memory",
    srcs = ["shared_memory.py"],
    deps = [
        ":ops",
        ":segments",
        ":transport",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/compiler:hlo",
    ],
)

py_library(
    name = "transport",
    srcs = ["transport.py"],
    deps = [
        ":ops",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "ops_test",
    srcs = ["ops_test.py"],
    devices = 2,
    disable = {"tpu": "one process owns a host's TPUs"},
    workers = 2,
    deps = [
        ":collectives",
        ":group",
        ":ops",
        ":segments",
        "//distribute/cluster:bootstrap",
        "//distribute/testing:backends",
        "//distribute/testing:case",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/replicas:pieces",
        "//xla_py/replicas:runner",
        "//xla_py/tracing:placement",
    ],
)

cpu_test(
    name = "segments_test",
    tags = ["any_jax"],
    workers = 2,
    deps = [
        ":segments",
        "//distribute/cluster:bootstrap",
        "//distribute/testing:case",
    ],
)
