"""One test file on one backend, as a dtensor_test declares it."""

import contextlib
import dataclasses
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from distribute.testing import backends, workers
from distribute.testing.runner import hardware

FILE_VARIABLE = "DISTRIBUTE_TEST_FILE"
QUICK_VARIABLE = "DISTRIBUTE_TEST_QUICK_COMPILE"
_PATIENCE_SECONDS = 7 * 24 * 3600


def run_by_hand() -> bool:
    """Whether this is `bazel run`, which sets no time limit and gives the test the terminal."""
    return "BUILD_WORKSPACE_DIRECTORY" in os.environ


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    file: str
    backend: backends.Backend
    workers: int = 1
    args: Sequence[str] = ()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    timeout_seconds: float = 300.0
    skip_reason: str | None = None

    @classmethod
    def from_bazel(cls, args: Sequence[str]) -> "Target":
        # In time to show every worker's stacks before Bazel ends the test.
        seconds, env = 0.9 * float(os.environ.get("TEST_TIMEOUT", cls.timeout_seconds)), {}
        if run_by_hand():  # One worker may sit in a debugger, and the others must wait.
            seconds, limit = _PATIENCE_SECONDS, "DISTRIBUTE_TIMEOUT_SECONDS"
            env[limit] = os.environ.get(limit, str(seconds))
        return cls(
            name=os.environ.get("TEST_TARGET", ""),
            file=os.environ[FILE_VARIABLE],
            backend=backends.backend(),
            workers=workers.num_workers(),
            args=args,
            env=env,
            timeout_seconds=seconds,
        )

    def banner(self) -> str:
        backend = self.backend
        size = f"{self.workers} worker(s) with {backend.devices} device(s) each"
        if backend.simulated:
            return f"SIMULATED {backend.name}: {size}, all virtual CPU devices. No accelerator ran."
        return f"backend {backend.name}: {size}"

    @contextlib.contextmanager
    def environment(self) -> Iterator[dict[str, str]]:
        """Holds the devices and the temporary folders, and gives the variables that name them."""
        with (
            hardware.reserve(self.backend, self.workers) as devices,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        ):
            yield {
                **self.env,
                **devices,
                **self._quick_compile(),
                "TEST_TMPDIR": os.environ.get("TEST_TMPDIR", scratch),
                # For tmp_path. pytest's default is shared by all tests, and outlives them.
                "PYTEST_DEBUG_TEMPROOT": scratch,
                backends.BACKEND_VARIABLE: self.backend.name,
                backends.DEVICES_VARIABLE: str(self.backend.devices),
                backends.SIMULATE_VARIABLE: "1" if self.backend.simulated else "",
                workers.COUNT_VARIABLE: str(self.workers),
                workers.SHARED_FOLDER_VARIABLE: os.path.join(scratch, "shared"),
            }

    def _quick_compile(self) -> dict[str, str]:
        """A small test spends most of its time on machine code that then runs only a few times."""
        settings = {**os.environ, **self.env}
        if settings.get(QUICK_VARIABLE) != "1" or self.backend.kind != "cpu":
            return {}
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        # Later releases have no such flag, and abort on it.
        if any(d.version < "0.11" for d in importlib.metadata.distributions(name="jaxlib")):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        return {"XLA_FLAGS": " ".join([*flags, settings.get("XLA_FLAGS", "")]).strip()}
