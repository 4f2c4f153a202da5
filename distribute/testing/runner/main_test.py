"""Runs the runner as Bazel does: a process, with Bazel's variables, on a file of cases."""

import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

# As a current rules_python starts a program: with a path that children do not inherit.
START = f"""
import runpy, sys
sys.path += {sys.path!r}
runpy.run_module("distribute.testing.runner.main", run_name="__main__")
"""
THREE_CASES = """
    from absl.testing import absltest, parameterized

    def test_function(): pass

    class Plain(absltest.TestCase):
        def test_fails(self): self.assertEqual(1, 2)

    class Cases(parameterized.TestCase):
        @parameterized.named_parameters(("one", 1))
        def test_value(self, value): self.assertEqual(value, 1)
"""


class Run:
    def __init__(self, folder, source, *args, keys="", **env):
        (folder / "sample_test.py").write_text(textwrap.dedent(source))
        self.logs, xml = folder / "outputs", folder / "test.xml"
        xml.unlink(missing_ok=True)
        result = subprocess.run(
            [sys.executable, "-c", START, *args],
            cwd=folder,
            env={
                "PATH": str(folder),  # No nvidia-smi, whatever the host.
                "DISTRIBUTE_TEST_FILE": "sample_test.py",
                "TEST_UNDECLARED_OUTPUTS_DIR": str(self.logs),
                "XML_OUTPUT_FILE": str(xml),
                **{name: str(value) for name, value in env.items()},
            },
            input=keys,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        print(result.stdout)
        self.passed, self.output = result.returncode == 0, result.stdout
        self.cases = {}
        for case in ElementTree.parse(xml).iter("testcase") if xml.exists() else ():
            kinds = {child.tag for child in case} & {"failure", "error", "skipped"}
            self.cases[case.get("name")] = min(kinds, default="passed")


@pytest.fixture
def run(tmp_path):
    return lambda *args, **env: Run(tmp_path, *args, **env)


@pytest.fixture
def job(run):
    return lambda *args, **env: run(*args, DISTRIBUTE_TEST_WORKERS=2, **env)


def test_shards_run_each_case_once_and_an_empty_shard_passes(run, tmp_path):
    status = tmp_path / "status"
    shards = [
        run(THREE_CASES, TEST_SHARD_INDEX=n, TEST_TOTAL_SHARDS=4, TEST_SHARD_STATUS_FILE=status)
        for n in range(4)
    ]
    assert [(shard.passed, shard.cases) for shard in shards] == [
        (True, {"test_function": "passed"}),
        (False, {"test_fails": "failure"}),
        (True, {"test_value_one": "passed"}),
        (True, {}),
    ]
    assert status.exists()


@pytest.mark.parametrize("setting", ["0", "1"])
def test_quick_compiles_keep_the_users_own_flags_last(run, setting):
    source = "import os\ndef test_it(): print(os.environ['XLA_FLAGS'])"
    output = run(source, DISTRIBUTE_TEST_QUICK_COMPILE=setting, XLA_FLAGS="--own").output
    assert "--own\n" in output
    assert ("level=0 " in output) == (setting == "1")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_conftest_among_the_files_takes_effect(run, tmp_path, workers):
    (tmp_path / "conftest.py").write_text("import pytest\n@pytest.fixture\ndef two(): return 2")
    result = run("def test_it(two): assert two == 2", DISTRIBUTE_TEST_WORKERS=workers)
    assert (result.passed, result.cases) == (True, {"test_it": "passed"})


@pytest.mark.parametrize(("code", "is_left"), [("pass", False), ("os._exit(0)", True)])
def test_an_early_exit_leaves_the_file_that_bazel_fails_it_by(run, tmp_path, code, is_left):
    run(f"import os\ndef test_it(): {code}", TEST_PREMATURE_EXIT_FILE=tmp_path / "early")
    assert (tmp_path / "early").exists() == is_left


def test_options_that_leave_no_case_fail_the_target_that_was_named(run):
    result = run(THREE_CASES, "-k", "absent", TEST_TARGET="//a:b_cpu", DISTRIBUTE_TEST_AIM="//a:b")
    assert not result.passed
    assert "leave no case" in result.output


def test_the_filter_takes_parts_of_names_and_globs(run):
    result = run(THREE_CASES, TESTBRIDGE_TEST_ONLY="Cases.test_value, test_f*n")
    assert result.passed
    assert result.cases == {"test_function": "passed", "test_value_one": "passed"}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def helper(): pass", "this file has no test cases"),
        ("import absent\ndef test_it(): pass", "No module named 'absent'"),
    ],
)
def test_a_file_that_runs_nothing_fails(run, workers, source, message):
    result = run(source, DISTRIBUTE_TEST_WORKERS=workers)
    assert not result.passed
    assert message in result.output


def test_a_misspelt_flag_fails(run):
    result = run("def test_it(): pass", "--colour=red")
    assert not result.passed
    assert "Unknown command line flag 'colour'" in result.output


def test_a_gpu_target_fails_without_a_gpu(run):
    result = run("def test_it(): pass", DISTRIBUTE_TEST_BACKEND="gpu")
    assert not result.passed
    assert "needs the gpu backend" in result.output
    assert "this host has 0 GPUs" in result.output


def test_a_gpu_target_fails_if_jax_does_not_use_the_gpu(run, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-of-no-host\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    result = run("def test_it(): pass", DISTRIBUTE_TEST_BACKEND="gpu")
    assert result.cases == {"test_it": "passed"}
    assert not result.passed
    assert "ran on the cpu" in result.output or "cannot start the gpu backend" in result.output


def test_a_simulation_says_so_and_a_skip_gives_its_reason(run):
    source = """
        from distribute.testing import backends

        @backends.skip_on("tpu", reason="no float64")
        def test_it(): pass
    """
    result = run(source, DISTRIBUTE_TEST_BACKEND="tpu_v4_2x2", DISTRIBUTE_TEST_SIMULATE=1)
    assert result.cases == {"test_it": "skipped"}
    assert result.output.startswith("SIMULATED tpu_v4_2x2: 1 worker(s) with 4 device(s)")
    assert "not on tpu_v4_2x2: no float64" in result.output


def test_the_first_failure_stops_the_other_workers_and_is_shown_first(job):
    result = job("""
        from distribute.testing import workers

        def test_first(): print("hello from", workers.worker_id())

        def test_second():
            workers.stall_worker(0)
            raise ValueError("only in worker 1")

        def test_third(): pass
    """)
    assert not result.passed
    assert result.cases == {
        "test_first": "passed",
        "test_second": "failure",
        "test_third": "skipped",
    }
    assert result.output.index("worker 1's log") < result.output.index("worker 0's log")
    for worker in (0, 1):
        assert f"hello from {worker}" in (result.logs / f"worker-{worker}.log").read_text()


def test_a_worker_that_dies_fails_the_case_and_is_shown_first(job):
    result = job("from distribute.testing import workers\ndef test_it(): workers.kill_worker(1)")
    assert result.cases == {"test_it": "failure"}
    assert "worker 1 died of SIGKILL" in result.output
    assert result.output.index("worker 1's log") < result.output.index("worker 0's log")


def test_a_stalled_worker_shows_its_stack_before_bazel_ends_the_test(job):
    source = "from distribute.testing import workers\ndef test_it(): workers.stall_worker(1)"
    result = job(source, TEST_TIMEOUT=6)
    assert not result.passed
    assert "it reached its time limit" in result.output
    assert "most recent call first" in result.output


def test_a_case_that_should_end_the_job_is_judged_by_what_the_workers_say(job):
    result = job("""
        from distribute.testing import workers

        @workers.ends_job("last words")
        def test_ends():
            print("last words")
            workers.kill_worker(0)
            workers.kill_worker(1)

        @workers.ends_job("last words")
        def test_ends_otherwise():
            raise ValueError("something else" or "last words")

        @workers.ends_job("last words")
        def test_goes_on(): print("last words")
    """)
    assert result.cases == {
        "test_ends": "passed",
        "test_ends_otherwise": "failure",
        "test_goes_on": "failure",
    }


def test_workers_shard_alike_and_an_empty_shard_passes(job):
    shards = [job(THREE_CASES, TEST_SHARD_INDEX=n, TEST_TOTAL_SHARDS=4) for n in (2, 3)]
    assert [(shard.passed, shard.cases) for shard in shards] == [
        (True, {"test_value_one": "passed"}),
        (True, {}),
    ]


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"DISTRIBUTE_TEST_AIM": "//a:sample_test"}, False),
        ({"DISTRIBUTE_TEST_AIM": "sample_test_cpu_tfrt", "DISTRIBUTE_TEST_WORKERS": 2}, False),
        ({"BUILD_WORKSPACE_DIRECTORY": "/"}, False),
        ({"DISTRIBUTE_TEST_AIM": "//a/..."}, True),
        ({}, True),
    ],
)
def test_a_filter_that_matches_nothing_fails_if_it_is_aimed_here(run, settings, passes):
    name = "//a:sample_test_cpu_tfrt"
    result = run(THREE_CASES, TESTBRIDGE_TEST_ONLY="typo", TEST_TARGET=name, **settings)
    assert result.passed == passes
    assert ("matches no case. There are: test_function, Plain." in result.output) != passes


def test_a_shard_passes_if_the_filter_matches_in_another(run):
    settings = {"TEST_SHARD_INDEX": 1, "TEST_TOTAL_SHARDS": 2, "BUILD_WORKSPACE_DIRECTORY": "/"}
    result = run(THREE_CASES, TESTBRIDGE_TEST_ONLY="test_function", **settings)
    assert (result.passed, result.cases) == (True, {})


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()", "1 / 0"])
def test_one_worker_is_debugged_under_bazel_run_with_no_time_limit(job, stop):
    source = f"""
        import os
        from distribute.testing import workers

        def test_it():
            assert int(os.environ["DISTRIBUTE_TIMEOUT_SECONDS"]) > 86400
            secret = 41 + workers.worker_id()
            if workers.worker_id() == 1:
                {stop}
            return None
    """
    keys = "import time; time.sleep(1.5)\np secret * 100\nc\n"
    result = job(source, "--pdb", keys=keys, BUILD_WORKSPACE_DIRECTORY="/", TEST_TIMEOUT=1)
    assert "(Pdb worker 1) 4200" in result.output
    assert result.cases == {"test_it": "failure" if stop == "1 / 0" else "passed"}
