"""Real Bazel on a separate repository that depends on this one."""

import re
import shutil
import sys

import pytest

from tools import lock
from tools.bootstrap import site
from tools.integration import commands, registry

ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "DISTRIBUTE_PYTHON": "3.11"}
OLDEST, NEWEST = (f"--repo_env=DISTRIBUTE_PYTHON={version}" for version in ("3.11", "3.13"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consumer") / "source"
    shutil.copytree(site.ROOT / "tools/testdata/consumer", folder)
    for entry in (folder / "MODULE.bazel", folder / "WORKSPACE"):
        entry.write_text(entry.read_text().replace("../../..", str(site.ROOT)))
    (folder / ".bazelrc").write_text(
        f"startup --output_user_root={folder.parent}/output\n"
        "common --noshow_progress --lockfile_mode=off\ntest --test_output=errors\n"
    )
    return folder


@pytest.fixture(scope="module")
def bazel(folder):
    def call(*args, env=None, **kwargs):
        env = ENVIRONMENT | (env or {})
        return commands.run(site.ROOT / "tools/bazel", *args, cwd=folder, env=env, **kwargs)

    yield call
    call("shutdown")


def outcomes(output):
    return dict(re.findall(r"^//greeting:(\w+) +(?:\(cached\) )?([A-Z]+)", output, re.MULTILINE))


def check_macros(bazel, *options, **kwargs):
    skipped = ["text_test_gpu", "text_test_2gpus", "workers_test_gpu", "workers_test_tpu"]
    assert outcomes(bazel("test", "//greeting/...", *options, **kwargs)) == {
        **dict.fromkeys(["text_test_cpu", "text_test_cpu_tfrt", "workers_test_cpu"], "PASSED"),
        **{name + twin: "SKIPPED" for name in skipped for twin in ("", "_tfrt")},
    }
    output = bazel("build", "//faulty:library", *options, succeeds=False, **kwargs)
    assert "faulty/leaning.py:2: imports greeting.words, which no direct dependency" in output
    assert "buildozer 'add deps @xla_distribute//third_party/py/psutil' //faulty:library" in output


def test_the_macros_work_from_another_module(bazel):
    check_macros(bazel)


def test_the_launcher_works_under_bazel_run(bazel):
    assert "[worker 1] hello from /" in bazel("run", "//greeting:chorus")


def test_a_filter_that_matches_nothing_fails_only_for_one_target(bazel):
    output = bazel("test", "//greeting:text_test_cpu", "--test_filter=typo", succeeds=False)
    assert "--test_filter=typo matches no case. There are: test_greeting" in output
    bazel("test", "//greeting:text_test_cpu", "--test_filter=greeting")
    bazel("test", "//greeting/...", "--test_filter=greeting")


def test_the_matrix_gives_the_reasons(bazel, folder):
    command = (sys.executable, site.ROOT / "tools/build.py", "matrix", "//greeting/...")
    lines = commands.run(*command, cwd=folder, env=ENVIRONMENT).splitlines()
    assert [" ".join(line.split()) for line in lines[-6:]] == [
        "test cpu cpu_tfrt gpu gpu_tfrt 2gpus 2gpus_tfrt tpu tpu_tfrt",
        "//greeting:text_test on on on on on on off[1] off[1]",
        "//greeting:workers_test on off[2] on on - - on on",
        "",
        "[1] greets no TPU",
        "[2] no reason given",
    ]


def test_coverage_has_the_lines_of_every_worker(bazel, folder):
    bazel("coverage", "//greeting:workers_test_cpu", "--combined_report=lcov")
    report = (folder / "bazel-out/_coverage/_coverage_report.dat").read_text()
    lines = "DA:1,1\nDA:2,1\nDA:3,1\nDA:4,1\nDA:5,1\nDA:6,0\n"
    assert f"SF:greeting/parts.py\n{lines}" in report


def test_a_suite_leaves_out_its_disabled_targets(bazel):
    found = outcomes(bazel("test", "//greeting:text_test"))
    assert found["text_test_cpu"] == "PASSED"
    assert "text_test_tpu" not in found


def test_binaries_tests_and_generated_files_are_checked(bazel):
    output = bazel("build", "--keep_going", "//faulty/...", succeeds=False)
    fixes = re.findall(r"buildozer 'add deps //greeting:words' //faulty:(\w+)", output)
    assert sorted(fixes) == ["binary", "from_generated", "library", "test"]


def test_unused_deps_are_reported_and_can_fail_the_build(bazel):
    fix = "buildozer 'remove deps @xla_distribute//third_party/py/absl_py' //faulty:wasteful"
    arguments = ("build", "//faulty:wasteful", "//faulty:unchecked")
    assert fix in bazel(*arguments, "--features=fail_on_unused_deps", succeeds=False)
    assert fix in bazel(*arguments)


def test_an_unknown_backend_fails_while_loading(bazel):
    output = bazel("query", "//misspelt/...", succeeds=False)
    assert "disable names the unknown backend 'cuda'" in output


def test_another_python_reruns_no_cpp_action(bazel, tmp_path):
    def build(python):
        log = tmp_path / "log.json"
        bazel("build", "//kernel", "//greeting:hello", python, f"--execution_log_json_file={log}")
        return set(re.findall(r'"mnemonic": "(\w+)"', log.read_text()))

    assert {"CppCompile", "CppLink"} <= build(OLDEST)
    assert build(NEWEST) == {"StrictDeps"}
    interpreter = re.search(r"hello from (.*)", bazel("run", "//greeting:hello", NEWEST))[1]
    assert commands.run(interpreter, "--version").startswith("Python 3.13.")
    own = f"--repo_env=DISTRIBUTE_PYTHON={interpreter}"
    assert f"hello from {interpreter}" in bazel("run", "//greeting:hello", own)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("3.9", "Set it to one of 3.11, 3.12, 3.13"), ("/absent", "is /absent. It does not run.")],
)
def test_a_python_that_cannot_be_used_is_named(bazel, setting, message):
    option = f"--repo_env=DISTRIBUTE_PYTHON={setting}"
    assert message in bazel("build", "//greeting:hello", option, succeeds=False)


def test_each_python_sees_only_its_own_lock_of_the_root_module(bazel, folder):
    module = (folder / "MODULE.bazel").read_text()
    (folder / "locks").mkdir()
    (folder / "locks/BUILD").touch()
    tags = ""
    for python, names in {"3.11": "psutil|tqdm", "3.13": "psutil"}.items():
        pins = re.findall(rf"(?m)^(?:{names})==(?:.*\\\n)*.*\n", lock.lock_file(python).read_text())
        (folder / "locks" / python).write_text("".join(pins))
        tags += f'python.lock(file = "//locks:{python}", python_version = "{python}")\n'
    (folder / "MODULE.bazel").write_text(module + tags)
    try:
        bazel("build", "@xla_python//:tqdm", OLDEST)
        bazel("build", "@xla_python//:psutil", NEWEST)
        output = bazel("build", "@xla_python//:tqdm", NEWEST, succeeds=False)
        assert "is Python 3.13, but tqdm is locked only for Python 3.11" in output
        output = bazel("build", "@xla_distribute//third_party/py/jax", succeeds=False)
        assert "package jax, which is not in the locks" in output
    finally:
        (folder / "MODULE.bazel").write_text(module)


def test_the_macros_work_from_a_workspace_file(bazel):
    check_macros(bazel, "--noenable_bzlmod")


def test_the_macros_work_with_rule_sets_from_a_registry(bazel):
    with registry.stand_in() as (address, downloaded):
        check_macros(bazel, "--repository_cache=", env={"DISTRIBUTE_REGISTRY": address})
    assert {"bazel_skylib", "rules_python"} <= downloaded
