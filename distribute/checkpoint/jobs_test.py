"""Whole jobs under the launcher: signals, kills, restarts and exit statuses."""

import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
from absl.testing import absltest

import distribute

PROGRAM = pathlib.Path(__file__).parent / "testdata/train.py"


def unbroken_weight():
    batches = distribute.Batches(np.arange(24.0), 6, shuffle=True)
    weight = momentum = 0.0
    for epoch in range(2):
        for rows in batches.rows(epoch, 0):
            momentum = 0.5 * momentum + 2 * (weight - rows.mean())
            weight -= 0.1 * momentum
    return weight


class JobsTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = self.create_tempdir().full_path

    def launch(self, options, fault):
        command = ["-m", "distribute.cli.main", "launch", "--no-pin", *options.split()]
        done = subprocess.run(
            [sys.executable, *command, PROGRAM, self.directory, fault],
            env={"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
            | {"XDG_CACHE_HOME": self.create_tempdir().full_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        return done.returncode, done.stdout

    def test_on_sigterm_to_one_worker_all_save_one_step_and_exit(self):
        status, output = self.launch("-n 2", "sigterm")
        self.assertEqual(status, 143, output)
        self.assertRegex(output, "workers? .* exited with status 143")
        self.assertIn("the program's own handler", output)
        (last,) = {re.findall(rf"at step (\d+) of worker {n}", output)[-1] for n in (0, 1)}
        self.assertEqual(os.listdir(self.directory), [f"step_{last}"])

    def test_sigterm_in_an_endless_evaluation_saves_the_step_before(self):
        status, output = self.launch("-n 2", "evaluation")
        self.assertEqual(status, 143, output)
        self.assertCountEqual(os.listdir(self.directory), ["step_2", "step_3"])

    def test_after_a_kill_during_a_save_fewer_workers_finish_the_run(self):
        status, output = self.launch("-n 2 --max-restarts 1 --min-workers 1", "kill")
        self.assertEqual(status, 0, output)
        self.assertIn("saving step 6 did not finish", output)
        result = json.loads(re.search("result (.*)", output)[1])
        self.assertEqual((result["from"], result["workers"]), (4, 1))
        self.assertAlmostEqual(result["w"], unbroken_weight(), places=4)
        # The program does not wait for its last save.
        self.assertCountEqual(os.listdir(self.directory), ["step_4", "step_6", "step_8"])

    def test_a_write_that_fails_after_the_last_line_fails_the_job(self):
        status, output = self.launch("-n 2", "full")
        self.assertEqual(status, 1, output)
        self.assertEqual(output.count("OSError: Saving step 8"), 2, output)
        self.assertIn("File too large", output)
        self.assertIn("workers 0, 1 exited with status 1", output)
        self.assertCountEqual(os.listdir(self.directory), ["step_2", "step_4", "step_6"])
