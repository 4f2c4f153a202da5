load("//:build_defs.bzl", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "cluster",
    srcs = ["__init__.py"],
    deps = [
        ":hostlist",
        ":launcher",
        ":mpi",
        ":resolver",
        ":slurm",
        ":spec",
        ":tf_config",
        "//third_party/py/lazy_loader",
    ],
)

py_library(
    name = "bootstrap",
    srcs = ["bootstrap.py"],
    deps = [
        ":dtensor_env",
        ":mpi",
        ":placement",
        ":resolver",
        ":roles",
        ":slurm",
        ":tf_config",
        "//third_party/py/absl_py",
        "//xla_py/cluster:job",
        "//xla_py/cluster:membership",
    ],
)

py_library(
    name = "dtensor_env",
    srcs = ["dtensor_env.py"],
    deps = [
        ":resolver",
        ":roles",
        ":spec",
    ],
)

py_library(
    name = "hostlist",
    srcs = ["hostlist.py"],
    deps = [":spec"],
)

py_library(
    name = "debugger",
    srcs = ["debugger.py"],
    deps = [":terminal"],
)

py_library(
    name = "terminal",
    srcs = ["terminal.py"],
)

cpu_test(
    name = "debugger_test",
    size = "small",
    tags = ["any_jax"],
    runtime_deps = [":launcher"],
)

py_library(
    name = "import_path",
    srcs = ["import_path.py"],
)

cpu_test(
    name = "import_path_test",
    size = "small",
    tags = ["any_jax"],
    runtime_deps = [":launcher"],
)

py_library(
    name = "launcher",
    srcs = ["launcher.py"],
    runtime_deps = [":debugger"],
    deps = [
        ":import_path",
        ":output",
        ":placement",
        ":resolver",
        ":terminal",
        ":workers",
        "//xla_py/cluster:network",
    ],
)

py_library(
    name = "mpi",
    srcs = ["mpi.py"],
    deps = [
        ":placement",
        ":resolver",
        ":spec",
        "//xla_py/cluster:network",
    ],
)

py_library(
    name = "output",
    srcs = ["output.py"],
)

py_library(
    name = "placement",
    srcs = ["placement.py"],
)

py_library(
    name = "resolver",
    srcs = ["resolver.py"],
    deps = [
        ":placement",
        ":spec",
    ],
)

py_library(
    name = "roles",
    srcs = ["roles.py"],
    deps = [
        ":resolver",
        ":spec",
        "//xla_py/cluster:network",
    ],
)

py_library(
    name = "slurm",
    srcs = ["slurm.py"],
    deps = [
        ":hostlist",
        ":placement",
        ":resolver",
        ":spec",
        "//xla_py/cluster:network",
    ],
)

py_library(
    name = "spec",
    srcs = ["spec.py"],
    deps = ["//xla_py/cluster:network"],
)

py_library(
    name = "tf_config",
    srcs = ["tf_config.py"],
    deps = [
        ":resolver",
        ":spec",
    ],
)

py_library(
    name = "workers",
    srcs = ["workers.py"],
    deps = [":output"],
)

py_library(
    name = "test_hosts",
    testonly = True,
    srcs = ["testdata/hosts.py"],
    deps = [":test_jobs"],
)

py_library(
    name = "test_jobs",
    testonly = True,
    srcs = ["testdata/jobs.py"],
    runtime_deps = [":test_worker"],
    deps = [
        "//third_party/py/jax",
        "//xla_py/cluster:network",
    ],
)

py_library(
    name = "test_worker",
    testonly = True,
    srcs = ["testdata/worker.py"],
    deps = [
        "//distribute",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//third_party/py/psutil",
        "//xla_py/cluster:job",
    ],
)

cpu_test(
    name = "bootstrap_test",
    size = "small",
    deps = [
        ":bootstrap",
        ":cluster",
        ":dtensor_env",
        ":roles",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//xla_py/cluster:job",
    ],
)

cpu_test(
    name = "hostlist_test",
    size = "small",
    deps = [
        ":hostlist",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "spec_test",
    size = "small",
    deps = [
        ":cluster",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "tensorflow_cases_test",
    size = "small",
    data = ["testdata/tensorflow_cases.json"],
    deps = [
        ":hostlist",
        ":roles",
        ":tf_config",
        "//third_party/py/absl_py",
    ],
)

dtensor_test(
    name = "faults_test",
    size = "medium",
    srcs = ["faults_test.py"],
    disable = {
        "gpu": "starts its own workers on CPUs",
        "tpu": "starts its own workers on CPUs",
    },
    deps = [
        ":test_jobs",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "joining_test",
    size = "medium",
    deps = [
        ":test_jobs",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//xla_py/cluster:network",
    ],
)

dtensor_test(
    name = "hosts_test",
    size = "medium",
    srcs = ["hosts_test.py"],
    disable = {
        "gpu": "starts its own workers on CPUs",
        "tpu": "starts its own workers on CPUs",
    },
    tags = ["system"],
    runtime_deps = ["//distribute/cli:main"],
    deps = [
        ":test_hosts",
        ":test_jobs",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "schedulers_test",
    size = "medium",
    tags = [
        "any_jax",
        "system",
    ],
    runtime_deps = [":cluster"],
    deps = [
        ":test_hosts",
        ":test_jobs",
        "//third_party/py/absl_py",
    ],
)
