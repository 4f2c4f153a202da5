"""Real Bazel on a separate repository that has a Python toolchain and a hub of its own."""

import shutil

import pytest

from tools.bootstrap import site
from tools.integration import commands, guest

# xla_distribute comes first, where a toolchain that it registered would win.
MODULE = f"""
bazel_dep(name = "xla_distribute")
local_path_override(module_name = "xla_distribute", path = "{site.ROOT}")
bazel_dep(name = "toolchains")
local_path_override(module_name = "toolchains", path = "../toolchains")
bazel_dep(name = "pypi")
local_path_override(module_name = "pypi", path = "../hub")
bazel_dep(name = "rules_python", version = "0.22.1")
xla = use_extension("@xla_distribute//third_party:extensions.bzl", "python")
"""
TOOLCHAINS = """
module(name = "toolchains")
bazel_dep(name = "rules_python", version = "0.22.1")
register_toolchains("//newest:toolchain")
"""
MORE = """
load("@xla_distribute//:build_defs.bzl", "py_binary", "py_library")
py_binary(name = "native", srcs = ["native.py"], deps = ["@xla_distribute//third_party/py/coverage"])
py_library(name = "leaning", srcs = ["leaning.py"], deps = ["@pypi//pytest"])
py_library(name = "mixed", srcs = ["leaning.py"], deps = ["@pypi//pluggy", "@xla_distribute//third_party/py/pytest"])
"""  # noqa: E501
# The syntax is newer than the host's Python, and the module is compiled for one version.
NATIVE = "from coverage import tracer\ntype Name = str\nprint(tracer.__file__)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("own_python")
    folder = root / "source"
    shutil.copytree(site.ROOT / "tools/testdata/own_python", folder)
    guest.hub(root / "hub")
    guest.write(root / "toolchains/MODULE.bazel", TOOLCHAINS)
    guest.toolchain(root / "toolchains/newest", "3.13", commands.interpreter("3.13"))
    guest.toolchain(root / "toolchains/unlocked", "3.99")
    guest.toolchain(root / "toolchains/silent", "")
    for name, text in {"BUILD": MORE, "native.py": NATIVE, "leaning.py": "import pluggy"}.items():
        guest.write(folder / "more" / name, text)
    (folder / ".bazelrc").write_text(
        f"startup --output_user_root={root}/output\n"
        "common --noshow_progress --lockfile_mode=off --repo_env=DISTRIBUTE_PYTHON=3.11\n"
        "test --test_output=errors\n"
    )
    yield folder
    commands.run(site.ROOT / "tools/bazel", "shutdown", cwd=folder)


def caller(folder, module):
    (folder / "MODULE.bazel").write_text(module)
    return lambda *args, **more: commands.run(site.ROOT / "tools/bazel", *args, cwd=folder, **more)


@pytest.fixture
def with_locks(folder):
    return caller(folder, MODULE)


@pytest.fixture
def with_hub(folder):
    return caller(folder, MODULE + 'xla.hub(repository = "@pypi")')


def test_a_stock_binary_keeps_its_toolchain(with_locks):
    assert "Python 3.13" in with_locks("run", "//:version")


def test_the_wheels_and_the_check_of_imports_follow_the_toolchain(with_locks):
    assert "tracer.cpython-313" in with_locks("run", "//more:native")


@pytest.mark.parametrize(
    ("name", "fault"), [("unlocked", "is Python 3.99"), ("silent", "states no version")]
)
def test_a_toolchain_with_no_lock_fails_in_analysis(with_locks, name, fault):
    option = f"--extra_toolchains=@toolchains//{name}:toolchain"
    output = with_locks("build", "--nobuild", "//more:native", option, succeeds=False)
    assert f"{fault}, but coverage is locked only for Python 3.11, 3.12, 3.13" in output


def test_two_versions_of_a_package_are_refused(with_locks):
    assert "mixed would get pluggy" in with_locks("build", "//more:mixed", succeeds=False)


def test_with_the_hub_there_is_one_of_each_and_workers_run(with_hub):
    assert "1 test passes" in with_hub("test", "//more:mixed", "//:rows_test_cpu")


def test_a_package_of_the_hub_does_not_provide_its_dependencies(with_hub):
    output = with_hub("build", "//more:leaning", succeeds=False)
    assert "buildozer 'add deps @pypi//pluggy' //more:leaning" in output


def test_a_package_that_the_hub_lacks_is_named(with_hub):
    output = with_hub("build", "//more:native", succeeds=False)
    assert "package coverage, which is not in the hub @pypi" in output
