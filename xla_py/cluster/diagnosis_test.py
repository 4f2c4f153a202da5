"""The judge's rules, on a simulated clock."""

import dataclasses

from absl.testing import parameterized

from xla_py.cluster import diagnosis
from xla_py.cluster.progress import Entry, Status

BETWEEN = Status(number=7, step=3, stack="File train.py, line 9")
WAITING = Status(number=8, step=3, inside=True, operation="sum")
EXITING = Status(number=7, step=3, exiting=True)
replace = dataclasses.replace
WORKING = replace(BETWEEN, effort=1)  # `run_for` moves it on.
DAY = 24 * 3600


class JudgeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.judge = None
        self.now = 0.0
        self.warnings = []

    def run_for(self, seconds, *statuses, tick=0.25):
        """Repeats these reports, None being silence. Returns the fault and its delay, if any."""
        self.judge = self.judge or diagnosis.Judge([f"h{n}:1" for n in range(len(statuses))])
        start = self.now
        while self.now < start + seconds:
            for worker, status in enumerate(statuses):
                if status is not None:
                    effort = int(self.now) * status.effort
                    self.judge.hear(worker, replace(status, effort=effort))
            self.now += tick
            self.review = self.judge.review(self.now, 600)
            if self.review.warning:
                self.warnings.append((self.review.warning, self.now - start))
            if self.review.fault:
                return self.review.fault, self.now - start
        return None

    def assert_event(self, event, pattern, earliest, latest):
        self.assertIsNotNone(event)
        self.assertRegex(event[0], f"(?s){pattern}")
        self.assertBetween(event[1], earliest, latest)

    def test_stuck_worker(self):
        fault = self.run_for(700, WAITING, BETWEEN, WAITING)
        self.assert_event(fault, "^worker 1 got stuck at step 3.*sum.*train.py", 600, 601)
        (warning,) = self.warnings
        self.assert_event(warning, "for worker 1 at step 3.*train.py", 30, 31)
        self.assertEqual(self.review.suspects, [1])

    def test_stuck_while_the_others_run_ahead_of_their_devices(self):
        fault = self.run_for(700, replace(WAITING, number=20, inside=False), BETWEEN)
        self.assert_event(fault, "^worker 1 got stuck", 600, 601)

    def test_stuck_inside_a_collective(self):
        fault = self.run_for(700, WAITING, WAITING)
        self.assert_event(fault, "^worker 0 and worker 1 got stuck.*not finished", 600, 601)

    def test_nobody_waits(self):
        self.assertIsNone(self.run_for(2000, BETWEEN, BETWEEN))
        self.assertEmpty(self.warnings)

    def test_a_slow_worker_that_keeps_moving(self):
        for n in range(5):
            reports = replace(WAITING, number=n + 1), replace(BETWEEN, number=n)
            self.assertIsNone(self.run_for(500, *reports))

    @parameterized.parameters((BETWEEN,), (WAITING,))
    def test_busy_time_does_not_count(self, slow):
        self.assertIsNone(self.run_for(100, WAITING, slow))
        self.assertIsNone(self.run_for(2000, WAITING, replace(slow, busy="compiling", effort=1)))
        self.assertIn("(compiling)", self.warnings[-1][0])
        self.assert_event(self.run_for(700, WAITING, slow), "got stuck", 499, 501)

    @parameterized.parameters(
        ("tracing", WAITING, 1800, 3600),
        ("compiling", WAITING, 1800, DAY),
        ("saving", BETWEEN, 1800, DAY),
        ("saving", EXITING, 1800, DAY),
        (None, EXITING, 1800, DAY),
    )
    def test_long_work_is_named_and_ends(self, activity, other, when_idle, in_all):
        for slow, limit in (BETWEEN, when_idle), (WORKING, in_all):
            self.setUp()
            fault = self.run_for(2 * DAY, other, replace(slow, busy=activity), tick=2)
            what = activity or "others have finished"
            self.assert_event(fault, f"^worker 1 got stuck.*{what}.*train.py", limit, limit + 6)
            (warning,) = self.warnings
            self.assert_event(warning, f"for worker 1 at step 3.*{what}", 30, 34)

    def test_each_piece_of_long_work_has_the_whole_limit(self):
        for spell in range(3):
            tracing = replace(BETWEEN, busy="tracing", spell=spell)
            self.assertIsNone(self.run_for(1700, tracing, tracing, tick=2))

    def test_a_save_waits_for_another_workers_background_thread(self):
        saving = replace(BETWEEN, busy="saving")
        self.assertIsNone(self.run_for(9000, saving, replace(WAITING, effort=1), tick=2))

    def test_a_worker_that_has_failed_waits_no_longer_than_the_limit(self):
        fault = self.run_for(700, WORKING, replace(EXITING, exit_status=3))
        self.assert_event(fault, "^worker 0 got stuck.*worker 1 exited with status 3", 600, 601)

    @parameterized.parameters((BETWEEN, 600), (WORKING, DAY))
    def test_all_wait_for_input(self, status, limit):
        waiter = replace(status, waiting_for="in", rounds={"in": 4})
        fault = self.run_for(2 * DAY, waiter, waiter, tick=2)
        self.assert_event(fault, "^worker 0 and worker 1 got stuck.*input", limit, limit + 6)
        (warning,) = self.warnings
        self.assert_event(warning, "worker 0 and worker 1 .*input.*train.py", 30, 34)

    def test_input_may_wait_for_another_workers_long_work(self):
        waiter = replace(BETWEEN, waiting_for="in", rounds={"in": 4})
        self.assertIsNone(self.run_for(1700, waiter, replace(BETWEEN, busy="saving"), tick=2))

    def test_a_waiters_busy_time_excuses_nobody(self):
        fault = self.run_for(700, replace(WAITING, busy="saving"), BETWEEN)
        self.assert_event(fault, "^worker 1 got stuck", 600, 601)

    @parameterized.parameters(5, 1000)
    def test_a_barrier_has_its_own_limit(self, limit):
        fault = self.run_for(2000, BETWEEN, replace(WAITING, limit=limit))
        self.assert_event(fault, "^worker 0 got stuck", limit, limit + 1)

    def test_a_long_barrier_may_end_before_the_late_worker_reports(self):
        self.assertIsNone(self.run_for(900, replace(WAITING, limit=1000), BETWEEN))
        self.assertIsNone(self.run_for(1, replace(WAITING, inside=False), BETWEEN))

    @parameterized.parameters((BETWEEN,), (WAITING,), (replace(BETWEEN, busy="saving"),))
    def test_silence(self, last_words):
        self.run_for(1, WAITING, WAITING, last_words, last_words)
        fault = self.run_for(700, WAITING, WAITING, None, None)
        self.assert_event(fault, "from worker 2 and worker 3 .* step 3", 598, 601)
        (warning,) = self.warnings
        self.assert_event(warning, "from worker 2 and worker 3", 29, 31)

    def test_missing_at_start_up(self):
        fault = self.run_for(700, WAITING, None, WAITING, None)
        self.assert_event(fault, r"^worker 1 and worker 3 \(h1:1, h3:1\) did not", 600, 601)
        (warning,) = self.warnings
        self.assert_event(warning, "worker 1 and worker 3", 30, 31)

    def test_early_exit(self):
        self.assert_event(self.run_for(5, WAITING, EXITING), "^worker 1 exited at step 3", 0, 0.5)

    def test_the_last_to_finish_is_waited_for(self):
        self.assertIsNone(self.run_for(2000, EXITING, WORKING))
        self.run_for(1, EXITING, replace(EXITING, inside=True))
        self.assertFalse(self.review.finished)
        self.run_for(1, EXITING, EXITING)
        self.assertTrue(self.review.finished)

    def test_a_mismatch_far_behind_the_newest_operation(self):
        def ahead(fifth):
            history = [Entry(n, n, fifth if n == 5 else "sum", False) for n in range(30)]
            return Status(number=29, history=history)

        long = "x" * 5000
        fault = self.run_for(5, ahead(f"{long}f32[3]{long}"), ahead(f"{long}f32[4]{long}"))
        self.assert_event(fault, r"at step 5.*worker 0: .*f32\[3\].*worker 1: .*f32\[4\]", 0, 0.5)
        self.assertLess(len(fault[0]), 2500)

    def test_two_exchanges_settle_their_own_disagreement(self):
        sides = [replace(WAITING, history=[Entry(8, 3, what, True)]) for what in "ab"]
        self.assertIsNone(self.run_for(5, *sides))

    def test_an_error_that_only_one_worker_had_and_caught(self):
        failed = replace(WAITING, number=9, failed=8, error="TypeError: no")
        self.assertIsNone(self.run_for(10, failed, failed))
        self.assert_event(self.run_for(10, WAITING, failed), "worker 1 failed.*TypeError", 1, 5)

    def test_stuck_input_thread(self):
        sides = [replace(BETWEEN, waiting_for="in", rounds={"in": n}) for n in (4, 3)]
        self.assert_event(self.run_for(700, *sides), "^worker 1 got stuck.*input", 600, 601)

    def test_blame_passes_through_a_worker_that_waits_for_input(self):
        waiter = replace(BETWEEN, waiting_for="in", rounds={"in": 4})
        fault = self.run_for(700, replace(WAITING, rounds={"in": 3}), waiter)
        self.assert_event(fault, "^worker 0 got stuck", 600, 601)

    @parameterized.parameters(
        (replace(BETWEEN, closed=["in"]), "stopped reading"), (EXITING, "exited")
    )
    def test_input_that_will_never_come(self, leaver, message):
        waiter = replace(BETWEEN, waiting_for="in", rounds={"in": 4})
        fault = self.run_for(10, waiter, replace(leaver, rounds={"in": 3}))
        self.assert_event(fault, f"worker 1:? {message}", 1, 2)
