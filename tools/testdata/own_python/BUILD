load("@rules_python//python:defs.bzl", stock_py_binary = "py_binary")
load("@xla_distribute//:build_defs.bzl", "dtensor_test", "py_binary", "py_library")

# It knows nothing of xla-distribute, and keeps this repository's toolchain.
stock_py_binary(
    name = "version",
    srcs = ["version.py"],
)

py_library(
    name = "rows",
    srcs = ["rows.py"],
    deps = ["@pypi//six"],
)

dtensor_test(
    name = "rows_test",
    srcs = ["rows_test.py"],
    workers = 2,
    deps = [
        ":rows",
        "@xla_distribute//distribute/testing:workers",
    ],
)

py_binary(
    name = "total",
    srcs = ["total.py"],
    deps = [
        ":rows",
        "@pypi//numpy",
        "@xla_distribute//distribute",
    ],
)
