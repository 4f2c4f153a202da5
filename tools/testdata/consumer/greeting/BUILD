load("@xla_distribute//:build_defs.bzl", "GPU_2DEVS_BACKEND", "dtensor_test", "py_binary", "py_library")

package(default_visibility = ["//visibility:public"])

genrule(
    name = "generate_words",
    outs = ["words.py"],
    cmd = """echo 'HELLO = "hello"' >$@""",
)

py_library(
    name = "words",
    srcs = ["words.py"],
)

py_library(
    name = "text",
    srcs = ["text.py"],
    deps = [
        ":words",
        "@xla_distribute//third_party/py/psutil",
    ],
)

py_library(
    name = "parts",
    srcs = ["parts.py"],
)

py_binary(
    name = "hello",
    srcs = ["hello.py"],
    deps = [":text"],
)

dtensor_test(
    name = "text_test",
    srcs = ["text_test.py"],
    additional_backends = [GPU_2DEVS_BACKEND],
    disable = {"tpu": "greets no TPU"},
    shard_count = {"cpu": 2},
    deps = [":text"],
)

dtensor_test(
    name = "workers_test",
    srcs = ["workers_test.py"],
    disable_tfrt = ["cpu"],
    workers = 2,
    deps = [
        ":parts",
        "@xla_distribute//distribute/testing:workers",
    ],
)

py_binary(
    name = "chorus",
    srcs = ["chorus.py"],
    deps = [
        ":text",
        "@xla_distribute//distribute/cluster:launcher",
    ],
)
