load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//distribute:above_dtensor"])

py_library(
    name = "claims",
    srcs = ["claims.py"],
    deps = ["//third_party/py/absl_py"],
)

py_library(
    name = "command",
    srcs = ["command.py"],
    visibility = ["//distribute/cli:__pkg__"],
    deps = [
        ":export",
        ":folders",
        ":manifest",
        ":stores",
        "//distribute:tables",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "contents",
    srcs = ["contents.py"],
    deps = [
        ":manifest",
        ":values",
        "//distribute:encoding",
        "//distribute:trees",
        "//distribute/dtensor:dvariable",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "entries",
    srcs = ["entries.py"],
    deps = [
        ":contents",
        ":manifest",
        ":storage",
        ":values",
        "//distribute:encoding",
        "//distribute/input:datasets",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "export",
    srcs = ["export.py"],
    runtime_deps = ["//third_party/py/safetensors"],
    deps = [
        ":contents",
        ":entries",
        ":extra",
        ":folders",
        ":manifest",
        ":storage",
        ":together",
        "//distribute:trees",
        "//distribute/dtensor:arrays",
        "//distribute/dtensor:dvariable",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "extra",
    srcs = ["extra.py"],
)

py_library(
    name = "folders",
    srcs = ["folders.py"],
    deps = [":manifest"],
)

py_library(
    name = "manager",
    srcs = ["manager.py"],
    deps = [
        ":claims",
        ":contents",
        ":entries",
        ":folders",
        ":manifest",
        ":moments",
        ":preemption",
        ":restoring",
        ":saving",
        ":stopping",
        ":storage",
        ":together",
        "//distribute:arguments",
        "//distribute/dtensor:agreement",
        "//third_party/py/jax",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "manifest",
    srcs = ["manifest.py"],
)

py_library(
    name = "matching",
    srcs = ["matching.py"],
    deps = [
        ":contents",
        ":entries",
        ":manifest",
        "//third_party/py/absl_py",
    ],
)

py_library(
    name = "moments",
    srcs = ["moments.py"],
    deps = [
        ":contents",
        ":entries",
        ":values",
        "//distribute/input:datasets",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:profile",
        "//xla_py/tracing:cells",
    ],
)

py_library(
    name = "preemption",
    srcs = ["preemption.py"],
    deps = ["//xla_py/cluster:job"],
)

py_library(
    name = "restoring",
    srcs = ["restoring.py"],
    deps = [
        ":entries",
        ":folders",
        ":manifest",
        ":matching",
        ":stores",
        ":together",
        "//third_party/py/absl_py",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "saving",
    srcs = ["saving.py"],
    deps = [
        ":folders",
        ":manifest",
        ":storage",
        ":stores",
        ":together",
        "//third_party/py/absl_py",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "stopping",
    srcs = ["stopping.py"],
    deps = [
        ":moments",
        ":preemption",
        "//distribute/input:datasets",
        "//third_party/py/absl_py",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "storage",
    srcs = ["storage.py"],
    runtime_deps = ["//third_party/py/orbax_checkpoint"],
    deps = [
        ":extra",
        ":manifest",
        ":stores",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "stores",
    srcs = ["stores.py"],
    runtime_deps = ["//third_party/py/orbax_checkpoint"],
    deps = [
        ":extra",
        ":manifest",
    ],
)

py_library(
    name = "together",
    srcs = ["together.py"],
    deps = [
        ":manifest",
        "//xla_py/cluster:job",
    ],
)

py_library(
    name = "values",
    srcs = ["values.py"],
    deps = [
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:placement",
    ],
)

cpu_test(
    name = "command_test",
    size = "small",
    data = glob(["testdata/version_1/**"]),
    tags = ["any_jax"],
    runtime_deps = [":command"],
    deps = [
        ":manifest",
        "//distribute/cli:main",
        "//third_party/py/absl_py",
        "//third_party/py/numpy",
        "//third_party/py/safetensors",
    ],
)

cpu_test(
    name = "directory_test",
    size = "medium",
    data = glob(["testdata/version_1/**"]),
    deps = [
        ":claims",
        ":manifest",
        ":storage",
        "//distribute",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/numpy",
    ],
)

cpu_test(
    name = "folders_test",
    size = "small",
    tags = ["any_jax"],
    deps = [
        ":folders",
        ":manifest",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "histories_test",
    size = "medium",
    deps = [
        ":folders",
        "//distribute",
        "//distribute/testing",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
    ],
)

cpu_test(
    name = "jobs_test",
    size = "medium",
    data = ["testdata/train.py"],
    runtime_deps = [
        ":manifest",
        "//distribute/cli:main",
        "//third_party/py/jax",
        "//third_party/py/optax",
    ],
    deps = [
        "//distribute",
        "//third_party/py/absl_py",
        "//third_party/py/numpy",
    ],
)

dtensor_test(
    name = "manager_test",
    size = "medium",
    srcs = ["manager_test.py"],
    data = glob(["testdata/version_1/**"]),
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":claims",
        ":manifest",
        ":storage",
        "//distribute",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/equinox",
        "//third_party/py/flax",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
        "//third_party/py/safetensors",
    ],
)

dtensor_test(
    name = "resume_test",
    size = "large",
    srcs = ["resume_test.py"],
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        "//distribute",
        "//distribute/dtensor",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

cpu_test(
    name = "state_test",
    size = "medium",
    data = glob(["testdata/version_*/**"]),
    deps = [
        "//distribute",
        "//distribute/adapters:nnx_support",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/flax",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/optax",
    ],
)

cpu_test(
    name = "stopping_test",
    size = "medium",
    deps = [
        "//distribute",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
    ],
)

cpu_test(
    name = "workers_test",
    size = "medium",
    workers = 2,
    deps = [
        ":manifest",
        "//distribute",
        "//distribute/testing",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/safetensors",
    ],
)
