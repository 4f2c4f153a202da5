import contextlib
import io
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
from absl.testing import absltest
from safetensors import numpy as safetensors

from distribute.checkpoint import manifest
from distribute.cli import main

VERSION_1 = pathlib.Path(__file__).parent / "testdata/version_1"


def run(*words):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main.main(["checkpoint", *map(str, words)])
    return status, output.getvalue()


class CommandTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir(), "run")
        self.file = self.directory.with_name("model.safetensors")
        shutil.copytree(VERSION_1, self.directory, copy_function=shutil.copyfile)

    def add_damaged(self):
        folder = shutil.copytree(self.directory / "step_1", self.directory / "step_2")
        (folder / "arrays/ocdbt.process_1/manifest.ocdbt").unlink()

    def test_list(self):
        (self.directory / "step_2").mkdir()
        (self.directory / "step_2/manifest.crc32").touch()
        (self.directory / "step_3.ab.partial").mkdir()
        status, text = run("list", self.directory)
        self.assertEqual(status, 0)
        self.assertRegex(text, r"step_1 +20\S+ +0.0\d MB +2 +params, optimizer, mean")
        self.assertRegex(text, "step_2 .* unreadable: manifest.json is missing")
        self.assertIn("Saving step 3 has not finished", text)
        text = run("list", f"{self.directory}/step_1/")[1]
        self.assertRegex(text, r"params/b +bfloat16\[3\]\n")
        self.assertRegex(text, r"optimizer/window/sums/w +float32\[4, 3\], 2 copies \(SUM\)")

    def test_verify(self):
        self.assertEqual(run("verify", self.directory), (0, "step_1: ok\n"))
        self.add_damaged()
        damage = "step_2: damaged: arrays/ocdbt.process_1/manifest.ocdbt is missing\n"
        self.assertEqual(run("verify", self.directory), (1, "step_1: ok\n" + damage))

    def test_verify_opens_the_arrays(self):
        self.add_damaged()
        folder = self.directory / "step_2"
        shutil.rmtree(folder / "arrays/ocdbt.process_1")
        (folder / "arrays/manifest.ocdbt").unlink()
        files = manifest.seal(folder, folder / "arrays")
        manifest.write(folder, manifest.read(folder) | {"files": files})
        status, text = run("verify", folder)
        self.assertEqual(status, 1)
        self.assertRegex(text, "step_2: damaged: the array .* cannot be read")

    def test_export_takes_the_newest_sound_checkpoint(self):
        self.add_damaged()
        status, text = run("export", self.directory, self.file)
        self.assertEqual(status, 0)
        self.assertRegex(text, "step_2: damaged.*\nWrote 3 tensors of step 1")
        tensors = safetensors.load_file(self.file)
        self.assertCountEqual(tensors, ["params.w", "params.b", "key"])
        np.testing.assert_array_equal(tensors["params.w"], np.arange(12).reshape(4, 3))
        self.assertEqual(tensors["params.b"].dtype.name, "bfloat16")
        run("export", self.directory, self.file, "--key", "optimizer/window/sums/")
        np.testing.assert_array_equal(safetensors.load_file(self.file)["w"], np.full((4, 3), 60))

    def test_mistakes_get_one_line(self):
        self.add_damaged()
        for words, message in [
            (["list", self.file], "There is no directory"),
            (["verify", self.directory.parent], "has no complete checkpoint"),
            (["export", self.directory / "step_2", self.file], "no sound checkpoint"),
            (["export", self.directory, self.file, "--key=param"], "'param'.*keys.*'params'"),
            (["export", self.directory, self.directory], "Is a directory"),
        ]:
            status, text = run(*words)
            self.assertEqual(status, 2)
            self.assertRegex(text.splitlines()[-1], f"^distribute checkpoint: .*{message}")
        self.assertEqual(os.listdir(self.directory.parent), ["run"])

    def test_it_needs_no_devices_and_ignores_the_cluster(self):
        program = f"""
import sys
from distribute.checkpoint import manifest
from distribute.cli import main
assert main.main(["checkpoint", "list", {str(self.directory / "step_1")!r}]) == 0
assert main.main(["checkpoint", "verify", {str(self.directory)!r}]) == 0
assert "jax" not in sys.modules
sys.exit(main.main(["checkpoint", "export", {str(self.directory)!r}, {str(self.file)!r}]))
"""
        env = {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "none", "TF_CONFIG": "{"}
        subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=120)
        self.assertIn("params.w", safetensors.load_file(self.file))
