load("//:build_defs.bzl", "py_binary")
load("//tools/testing:cpu_test.bzl", "cpu_test")

py_binary(
    name = "merge",
    srcs = ["merge.py"],
    visibility = ["//visibility:public"],
)

cpu_test(
    name = "merge_test",
    size = "small",
    tags = ["any_jax"],
    deps = [":merge"],
)
