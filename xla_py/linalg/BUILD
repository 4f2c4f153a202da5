load("//:build_defs.bzl", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//:__subpackages__"])

py_library(
    name = "linalg",
    srcs = ["__init__.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":decompositions",
        ":magma",
        "//third_party/py/lazy_loader",
    ],
)

py_library(
    name = "checks",
    testonly = True,
    srcs = ["checks.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "decompositions",
    srcs = ["decompositions.py"],
    deps = [
        ":derivatives",
        ":stock",
        "//third_party/py/jax",
    ],
)

dtensor_test(
    name = "decompositions_test",
    srcs = ["decompositions_test.py"],
    disable = {"tpu": "no float64"},
    disable_tfrt = {
        "cpu": "the kernels are its subject",
        "gpu": "a GPU always uses XLA's solvers",
    },
    deps = [
        ":checks",
        ":decompositions",
        ":kernels",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/scipy",
        "//xla_py/native:loader",
    ],
)

py_library(
    name = "derivatives",
    srcs = ["derivatives.py"],
    deps = [
        ":primitives",
        ":stock",
        "//third_party/py/jax",
    ],
)

dtensor_test(
    name = "derivatives_test",
    srcs = ["derivatives_test.py"],
    disable = {"tpu": "no float64"},
    disable_tfrt = {
        "cpu": "the kernels are its subject",
        "gpu": "a GPU always uses XLA's solvers",
    },
    deps = [
        ":checks",
        ":decompositions",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "kernels",
    srcs = ["kernels.py"],
    data = ["//xla_py/native/linalg"],
    deps = [
        "//third_party/py/scipy",
        "//xla_py/native:loader",
        "//xla_py/system:libraries",
    ],
)

cpu_test(
    name = "kernels_test",
    deps = [
        ":checks",
        ":decompositions",
        ":kernels",
        ":magma",
        "//third_party/py/absl_py",
        "//third_party/py/numpy",
        "//third_party/py/scipy",
        "//xla_py/system:fakes",
        "//xla_py/system:libraries",
    ],
)

py_library(
    name = "magma",
    srcs = ["magma.py"],
    deps = ["//xla_py/system:libraries"],
)

py_library(
    name = "primitives",
    srcs = ["primitives.py"],
    deps = [
        ":kernels",
        ":stock",
        ":tall",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "stock",
    srcs = ["stock.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "tall",
    srcs = ["tall.py"],
    deps = [
        ":stock",
        "//third_party/py/jax",
    ],
)

dtensor_test(
    name = "tall_test",
    srcs = ["tall_test.py"],
    devices = 4,
    disable = {
        "gpu": "shards over CPU devices",
        "tpu": "shards over CPU devices",
    },
    deps = [
        ":checks",
        ":decompositions",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py:backends",
        "//xla_py/compiler:hlo",
    ],
)
