"""Finds or provides the release of Bazel that .bazelversion names."""

from __future__ import annotations

import json
import os
import pathlib
import platform
import re
import shutil
import subprocess
import tempfile

from tools.bootstrap import site

RELEASES = "https://github.com/bazelbuild/bazel/releases/download"
# The versions that BAZEL_REAL may have.
OLDEST, BEYOND = (7, 1), (10, 0)
SHA256 = {
    "bazel-7.7.1-darwin-arm64": "fe8a1ee9064e94afae075c0dd4efb453db9c1373b9df12fecbff8479d408eb08",
    "bazel-7.7.1-linux-arm64": "71df04ec724f1b577f1f47ec9a6b81d13f39683f6c3215cacf45fdaf40b2c5c1",
    "bazel-7.7.1-linux-x86_64": "115a1b62be95f29e5821d4dddffba1b058905a48019b499919c285e7f708d5e2",
}


def wanted() -> str:
    return (site.ROOT / ".bazelversion").read_text().strip()


def version_of(bazel: pathlib.Path) -> str | None:
    try:
        result = subprocess.run([bazel, "--version"], capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(r"^bazel (\d+\.\d+\.\d+\w*)", result.stdout, re.MULTILINE)
    return match[1] if match else None


def series(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _unwrapped(bazel: str) -> pathlib.Path:
    # The `bazel` of Debian and of conda-forge is a script. One calls tools/bazel again, and the
    # other splits quoted arguments.
    path = pathlib.Path(shutil.which(bazel) or bazel).absolute()
    real = path.with_name("bazel-real")
    return real if path.name == "bazel" and real.exists() else path


def installed() -> pathlib.Path | None:
    """The Bazel in BAZEL_REAL, of any supported version, or else the wanted one on PATH."""
    if named := os.environ.get("BAZEL_REAL"):
        bazel = _unwrapped(named)
        found = version_of(bazel)
        if not found or not OLDEST <= series(found) < BEYOND:
            what = f"Bazel {found}" if found else "not a Bazel that runs"
            raise site.SetupError(
                f"BAZEL_REAL is {named}, which is {what}, but this repository needs Bazel 7.1 or "
                "later, 8 or 9. Point BAZEL_REAL at such a release, or unset it."
            )
        return bazel
    for name in (f"bazel-{wanted()}", "bazel", "bazelisk"):
        for folder in os.get_exec_path():
            if path := shutil.which(name, path=folder):
                bazel = _unwrapped(path)
                if (
                    bazel.resolve().parts[-2:] != ("tools", "bazel")
                    and version_of(bazel) == wanted()
                ):
                    return bazel
    return None


def release() -> site.Download:
    machine = platform.machine().replace("aarch64", "arm64")
    name = f"bazel-{wanted()}-{platform.system().lower()}-{machine}"
    if name not in SHA256:
        raise site.SetupError(f"No checksum of {name} is known.")
    base = os.environ.get("BAZELISK_BASE_URL") or RELEASES
    return site.Download(f"{base}/{wanted()}/{name}", SHA256[name])


def _official(download: site.Download) -> pathlib.Path:
    def make(folder: pathlib.Path) -> None:
        site.fetch(download, folder / "bazel")
        (folder / "bazel").chmod(0o755)

    return site.cached(f"bazel-{wanted()}", make) / "bazel"


def conda_environment(name: str, *arguments: str) -> pathlib.Path:
    """A cached conda environment, made by whichever of conda's clients is installed."""

    def make(folder: pathlib.Path) -> None:
        client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if client is None:
            raise site.SetupError("None of micromamba, mamba and conda is on PATH.")
        print(f"Installing {name} in {folder}", flush=True)
        channel = ("--override-channels", "--channel", "conda-forge")
        site.run(client, "create", "--yes", "--quiet", "--prefix", folder, *channel, *arguments)

    return site.cached(name, make)


def _conda(*arguments: str) -> pathlib.Path:
    return conda_environment(f"bazel-{wanted()}-conda", *arguments) / "bin" / "bazel-real"


def conda_downloads() -> list[site.Download]:
    """The packages of conda-forge's Bazel, its JDK among them."""
    prefix = _conda(f"bazel={wanted()}").parents[1]
    records = [json.loads(path.read_text()) for path in sorted(prefix.glob("conda-meta/*.json"))]
    return [site.Download(record["url"], record["sha256"]) for record in records]


def _from_folder(folder: pathlib.Path) -> pathlib.Path:
    if files := site.offline_files(folder, "bazel"):
        return _official(release()._replace(url=files[0].as_uri()))
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as listing:
        packages = site.offline_files(folder, "conda")
        print(
            "@EXPLICIT", *(path.as_uri() for path in packages), sep="\n", file=listing, flush=True
        )
        return _conda("--offline", "--file", listing.name)


def provide() -> pathlib.Path:
    if bazel := installed():
        return bazel
    if folder := site.offline():
        return _from_folder(folder)
    failures = []
    for source in (lambda: _official(release()), lambda: _conda(f"bazel={wanted()}")):
        try:
            return source()
        except site.SetupError as error:
            failures.append(f"- {error}")
    raise site.SetupError(
        f"Bazel {wanted()} is not installed, and neither its official release nor conda-forge's "
        "build could be had:\n" + "\n".join(failures) + f"\nInstall Bazel {wanted()}, bazelisk or "
        "micromamba, or set BAZEL_REAL to the path of that Bazel."
    )


def startup_options(bazel: pathlib.Path) -> list[str]:
    """conda-forge's Bazel has its JDK beside it, with a list of authorities of its own."""
    prefix = bazel.resolve().parents[1]
    if not (prefix / "conda-meta").is_dir():
        return []
    options = [f"--server_javabase={prefix / 'lib' / 'jvm'}"]
    # The helper programs inside the binary cannot find their libraries. This unpacked copy can.
    options += [f"--install_base={path}" for path in prefix.glob("share/bazel/install/*/")][:1]
    for store in ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"):
        if os.path.exists(store):
            return [*options, f"--host_jvm_args=-Djavax.net.ssl.trustStore={store}"]
    return options
