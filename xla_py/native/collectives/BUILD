load("@rules_cc//cc:defs.bzl", "cc_test")
load("//:build_defs.bzl", "ffi_library")

ffi_library(
    name = "collectives",
    srcs = ["handlers.cc"],
    hdrs = glob(["*.h"]),
    visibility = ["//xla_py/collectives:__pkg__"],
)

[
    cc_test(
        name = "stress_test_" + name,
        size = "small",
        srcs = ["stress_test.cc"] + glob(["*.h"]),
        copts = [
            "-std=c++17",
            "-O1",
            "-fno-sanitize-recover=all",
            "-fprofile-update=atomic",  # Or the counters of `bazel coverage` race.
            "-fsanitize=" + sanitizers,
        ],
        linkopts = [
            "-pthread",
            "-fsanitize=" + sanitizers,
        ],
        tags = ["any_jax"],
    )
    for name, sanitizers in {
        "asan": "address,undefined",
        "tsan": "thread",
    }.items()
]
