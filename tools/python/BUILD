load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")
load(":lock_test.bzl", "lock_test")
load(":toolchain.bzl", "current_python")

current_python(
    name = "current",
    visibility = ["//visibility:public"],
)

py_library(
    name = "uv",
    srcs = ["uv.py"],
    visibility = ["//tools:__subpackages__"],
    deps = ["//tools/bootstrap:site"],
)

lock_test(
    name = "lock_test",
    size = "small",
)

cpu_test(
    name = "pins_test",
    size = "small",
    data = [
        "//:pyproject.toml",
        "//third_party/py:locks",
    ],
    runtime_deps = ["//third_party/py/jax"],
    deps = [
        "//third_party/py/pytest",
        "//tools:lock",
    ],
)
