load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

# The action runs these as plain files: as a py_binary the checker would have to check itself first.
filegroup(
    name = "checker_files",
    srcs = [
        "checker.py",
        "imports.py",
        "main.py",
        "//tools:build_files.py",
    ],
    visibility = ["//visibility:public"],
)

py_library(
    name = "imports",
    srcs = ["imports.py"],
)

py_library(
    name = "checker",
    srcs = ["checker.py"],
    deps = [
        ":imports",
        "//tools:build_files",
    ],
)

py_library(
    name = "main",
    srcs = ["main.py"],
    deps = [":checker"],
)

cpu_test(
    name = "checker_test",
    size = "small",
    deps = [
        ":main",
        "//third_party/py/pytest",
    ],
)
