"""tools/bazel on a host that has only what each case gives it, with a server on loopback."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest

from tools.bootstrap import binary, site

WANTED = binary.wanted()


def stand_in(path, version=WANTED):
    """A Bazel that prints its own path, its arguments and the options that it was given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo bazel {version} && exit\n'
        f'echo "ran {path}"; printf "[%s]" "$@"; cat "${{1#--bazelrc=}}"\n'
    )
    path.chmod(0o755)
    return path


@pytest.fixture
def server(tmp_path):
    (tmp_path / "www").mkdir()
    (tmp_path / "www" / "bazel_registry.json").write_text("{}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def wrapper(tmp_path, server):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("bash", "cat", "cksum", "dirname", "realpath"):
        (programs / name).symlink_to(shutil.which(name))
    (programs / "python3").symlink_to(os.path.realpath(sys.executable))
    environment = {
        "PATH": str(programs),
        "HOME": str(tmp_path / "a home"),
        "BAZELISK_BASE_URL": server,
        "DISTRIBUTE_REGISTRY": server,
    }

    def run(*args, script=site.ROOT / "tools/bazel", **env):
        env = environment | {name: str(value) for name, value in env.items()}
        result = subprocess.run([script, *args], env=env, capture_output=True, text=True)
        assert bool(result.returncode) != result.stdout.startswith("ran "), result
        return result.stdout or result.stderr

    return run


def test_the_right_bazel_on_path_gets_the_arguments_and_the_registry(wrapper, tmp_path, server):
    stand_in(tmp_path / "bin/bazel", "6.0.0")
    right = stand_in(tmp_path / "bin/bazelisk")
    output = wrapper("test", "two words", "")
    assert output.startswith(f"ran {right}\n")
    assert "[test][two words][]common --sandbox_add_mount_pair=/tmp\n" in output
    assert output.endswith(f"common --registry={server}\n")


def test_a_warm_call_needs_neither_python_nor_the_network(wrapper, tmp_path):
    stand_in(tmp_path / "bin/bazel")
    first = wrapper("info")
    (tmp_path / "bin/python3").unlink()
    assert wrapper("info") == first


def test_a_bazel_that_was_removed_is_replaced(wrapper, tmp_path):
    first = stand_in(tmp_path / "bin/bazel")
    wrapper("info")
    first.unlink()
    second = stand_in(tmp_path / "bin/bazelisk")
    assert wrapper("info").startswith(f"ran {second}\n")


def test_a_link_to_the_wrapper_works_and_is_not_taken_for_bazel(wrapper, tmp_path):
    (tmp_path / "bin/bazel").symlink_to(site.ROOT / "tools/bazel")
    right = stand_in(tmp_path / "bin/bazelisk")
    assert wrapper("info", script=tmp_path / "bin/bazel").startswith(f"ran {right}\n")


@pytest.mark.parametrize("version", [WANTED, "8.7.0", "9.0.0"])
def test_bazel_real_wins(wrapper, tmp_path, version):
    stand_in(tmp_path / "bin/bazel")
    named = stand_in(tmp_path / "named", version)
    assert wrapper("info", BAZEL_REAL=named).startswith(f"ran {named}\n")


@pytest.mark.parametrize("version", ["6.5.0", "7.0.2", "10.0.0"])
def test_bazel_real_must_be_a_supported_version(wrapper, tmp_path, version):
    output = wrapper("info", BAZEL_REAL=stand_in(tmp_path / "named", version))
    assert f"is Bazel {version}, but this repository needs Bazel 7.1 or later, 8 or 9" in output


def test_a_later_bazel_needs_a_registry(wrapper, tmp_path):
    (tmp_path / "www/bazel_registry.json").unlink()
    output = wrapper("info", BAZEL_REAL=stand_in(tmp_path / "named", "9.0.0"))
    assert "Bazel 9 needs rule sets from a registry" in output


def test_a_release_is_used_only_if_its_checksum_is_right(wrapper, tmp_path, server, monkeypatch):
    name = binary.release().url.rpartition("/")[2]
    release = stand_in(tmp_path / "www" / WANTED / name)
    output = wrapper("info")
    assert f"has the SHA-256 {site.sha256(release)}, but should have" in output
    assert f"Install Bazel {WANTED}, bazelisk or micromamba" in output

    monkeypatch.setitem(binary.SHA256, name, site.sha256(release))
    monkeypatch.setattr(
        os, "environ", {"PATH": "", "XDG_CACHE_HOME": str(tmp_path), "BAZELISK_BASE_URL": server}
    )
    assert binary.version_of(binary.provide()) == WANTED


def test_a_page_in_place_of_the_registry_is_no_answer(wrapper, tmp_path):
    stand_in(tmp_path / "bin/bazel")
    (tmp_path / "www/bazel_registry.json").write_text("<html>Blocked</html>")
    output = wrapper("info")
    assert "does not answer" in output
    assert "Install apt and debian-archive-keyring" in output


def test_an_offline_folder_is_checked(wrapper, tmp_path):
    stand_in(tmp_path / "bin/bazel")
    folder = tmp_path / "offline"
    assert "which has a file SHA256SUMS" in wrapper("info", DISTRIBUTE_OFFLINE=folder)
    (folder / "debian").mkdir(parents=True)
    (folder / "SHA256SUMS").write_text("00  debian/a.deb\n")
    assert "a.deb is missing" in wrapper("info", DISTRIBUTE_OFFLINE=folder)
    (folder / "debian/a.deb").touch()
    assert "but should have 00" in wrapper("info", DISTRIBUTE_OFFLINE=folder)


@pytest.mark.parametrize(
    ("arguments", "aim"),
    [
        ("test //a:b --test_filter=c", "//a:b"),
        ("test --config simulate --test_filter A::test_b b_test_cpu", "b_test_cpu"),
        ("test //a:b //a:c --test_filter=c", ""),
        ("test ... a:b --test_filter=c", ""),
        ("test //a:b", ""),
    ],
)
def test_a_filter_for_one_target_names_that_target(wrapper, tmp_path, arguments, aim):
    bazel = stand_in(tmp_path / "bin/bazel")
    bazel.write_text(bazel.read_text() + 'echo "aim=$DISTRIBUTE_TEST_AIM"')
    assert wrapper(*arguments.split()).endswith(f"aim={aim}\n")
