load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//tools:__subpackages__"])

exports_files([
    "bazel",
    "build_files.py",
])

py_library(
    name = "build_files",
    srcs = ["build_files.py"],
)

py_library(
    name = "lock",
    srcs = ["lock.py"],
    deps = [
        "//tools/bootstrap:site",
        "//tools/python:uv",
    ],
)

py_library(
    name = "build",
    srcs = ["build.py"],
    deps = [
        "//tools/bootstrap:site",
        "//tools/packaging:environments",
        "//tools/packaging:gather",
        "//tools/testing:matrix",
        "//tools/testing:shards",
    ],
)

cpu_test(
    name = "build_test",
    size = "small",
    data = [
        "//:pyproject.toml",
        "//third_party/py:locks",
    ],
    deps = [
        ":build",
        "//third_party/py/pytest",
        "//tools/bootstrap:site",
    ],
)
