"""A fault ends every worker, with the cause. The _tfrt twin does it all again over Gloo.

Unless a case shortens it, the limit is 600 s, so no case can pass by merely running into it.
benchmarks/cluster/faults.py times the same scenarios.
"""

import os

from absl.testing import parameterized

from distribute.cluster.testdata import jobs

TRANSPORT = "Gloo" if os.environ.get("XLA_PY_RUNTIME") == "stock" else "shared memory"


class FaultsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.jobs = cls.enter_context(jobs.Jobs())

    def assertEnded(self, outcomes, *patterns):
        for outcome in outcomes:
            self.assertEqual(outcome.status, 1, outcome.log)
            self.assertIn(TRANSPORT, outcome.report["transport"])
            self.assertNotIn("total", outcome.report)
            for pattern in patterns:
                self.assertRegex(outcome.log, pattern)

    @parameterized.parameters(
        ("kill", 0, 2, -9, "worker 0 died at step 3"),
        ("kill_with_child", 1, 3, -9, "worker 1 died at step 3"),
        ("raise", 0, 2, 1, "worker 0 raised an exception at step 3: KeyError: .no column 'label'"),
        ("raise", 1, 3, 1, "worker 1 raised an exception at step 3: KeyError: .no column 'label'"),
        ("exit3", 0, 2, 1, "worker 0 exited at step 3"),
        ("exit0", 1, 2, 1, "worker 1 exited at step 3"),
    )
    def test_a_worker_leaves(self, scenario, culprit, workers, status, message):
        outcomes = self.jobs.run(scenario, culprit, workers=workers)
        self.assertEqual(outcomes.pop(culprit).status, status)
        self.assertEnded(outcomes, message)

    @parameterized.parameters(
        ("kind", "(?i)reduce|sum", "gather"),
        ("shape", r"\[3\]", r"\[4\]"),
        ("dtype", "f(loat)?32", "i(nt)?32"),
        ("keys", "loss", "count"),
        ("lone_barrier", "(?i)reduce|sum", "barrier"),
        ("lone_save", "(?i)reduce|sum", "save"),
    )
    def test_workers_disagree(self, scenario, first, second):
        outcomes = self.jobs.run(scenario)
        self.assertEnded(outcomes, "worker 0 and worker 1 disagree at step 3")
        for outcome in outcomes:
            self.assertNotIn("number", outcome.report)
            sides = outcome.log.partition("  worker 0: ")[2].split("  worker 1: ")
            self.assertRegex(sides[0], first)
            self.assertRegex(sides[1], second)

    def test_a_difference_in_the_last_step_fails_the_job(self):
        sides = r"worker 0: .* float32\[\] 1.0\n  worker 2: .* float32\[\] 2.0"
        self.assertEnded(self.jobs.run("differ_and_finish", 2, workers=3), sides)

    @parameterized.parameters("sleep", "sleep_in_input")
    def test_a_stuck_worker_shows_its_stack(self, scenario):
        outcomes = self.jobs.run(scenario)
        self.assertEnded(outcomes, "worker 1 got stuck at step 3", "in read_slow_disk")

    @parameterized.parameters(
        ("sleep_in_all_input", 1, "worker 0 and worker 1 got stuck .* waiting for input"),
        ("sleep_in_trace", 1, "worker 1 got stuck at step 3 .* tracing"),
        ("sleep_in_restore", 0, "worker . got stuck at step 3 .* a checkpoint"),
        ("sleep_at_the_end", 0, "worker 0 got stuck at step 3 .* others have finished"),
        ("sleep_after_failure", 0, "worker 0 got stuck at step 3 .* worker 1 exited with status 3"),
    )
    def test_no_wait_is_endless(self, scenario, culprit, message):
        self.assertEnded(self.jobs.run(scenario, culprit), message, "Where worker . is")

    @parameterized.parameters(("freeze", 0), ("hold_lock", 0), ("hold_lock", 1))
    def test_a_worker_falls_silent(self, scenario, culprit):
        outcomes = self.jobs.run(scenario, culprit, abandon=[culprit] * (scenario == "freeze"))
        log = outcomes.pop(culprit).log
        self.assertEqual(" in stall\n" in log, scenario == "hold_lock", log)
        self.assertEnded(outcomes, rf"no sign of life from worker {culprit} for \d+ s, at step 3")

    @parameterized.parameters(("lone_sum", 0), ("lone_sum_while_stuck", 1), ("lone_jit", 1))
    def test_plain_jax_that_waits_for_another_worker(self, scenario, stuck):
        message = f"worker {stuck} got stuck at step 3 .* worker 0 is waiting in a JAX operation"
        self.assertEnded(self.jobs.run(scenario, 0), message)

    def test_slow_work_that_is_announced_and_a_late_finish_are_no_fault(self):
        for outcome in self.jobs.run("dawdle", 0):
            self.assertEqual((outcome.status, outcome.report.get("total")), (0, 18), outcome.log)
            self.assertRegex(outcome.log, r"\A(report .*\n)+\Z")

    def test_sigterm_to_one_stops_all_at_one_step(self):
        outcomes = self.jobs.run("preempt", 2, workers=3)
        self.assertEqual([outcome.status for outcome in outcomes], [143] * 3, outcomes)
        ((step, total),) = {(each.report["stopped_at"], each.report["total"]) for each in outcomes}
        self.assertGreaterEqual(step, 50)
        self.assertEqual(total, 6 * step)
