load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//:__subpackages__"])

py_library(
    name = "calls",
    srcs = ["calls.py"],
    deps = [
        ":cells",
        ":jaxprs",
        ":outline",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "cells",
    srcs = ["cells.py"],
    deps = [
        ":frames",
        ":jaxprs",
        "//third_party/py/jax",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "compiled_function",
    srcs = ["compiled_function.py"],
    deps = [
        ":cells",
        ":executable",
        ":frames",
        ":jaxprs",
        ":placement",
        ":staging",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:profile",
    ],
)

py_library(
    name = "executable",
    srcs = ["executable.py"],
    deps = [
        ":calls",
        ":cells",
        ":jaxprs",
        "//third_party/py/jax",
        "//xla_py:tuning",
        "//xla_py/cluster:job",
        "//xla_py/cluster:progress",
        "//xla_py/compiler:hlo",
    ],
)

py_library(
    name = "fingerprint",
    srcs = ["fingerprint.py"],
    deps = [
        ":jaxprs",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "frames",
    srcs = ["frames.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "jaxprs",
    srcs = ["jaxprs.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "outline",
    srcs = ["outline.py"],
    deps = [
        ":jaxprs",
        ":placement",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "placement",
    srcs = ["placement.py"],
    deps = [
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "staging",
    srcs = ["staging.py"],
    deps = [
        ":cells",
        ":frames",
        ":jaxprs",
        ":placement",
        "//third_party/py/jax",
    ],
)

cpu_test(
    name = "calls_test",
    size = "small",
    deps = [
        ":calls",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "compiled_function_test",
    size = "small",
    srcs = ["compiled_function_test.py"],
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":cells",
        ":compiled_function",
        ":placement",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "fingerprint_test",
    size = "small",
    deps = [
        ":fingerprint",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "outline_test",
    size = "small",
    deps = [
        ":outline",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)
