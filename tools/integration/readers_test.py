"""What plain pytest and the hints of strict deps read in BUILD files, against what Bazel reads."""

import collections
import subprocess
import types
from xml.etree import ElementTree

from distribute.testing import backends
from tools import build_files
from tools.bootstrap import site
from tools.testing import checkout, matrix

ROOT = site.ROOT.resolve()
SECONDS = {"short": 60, "moderate": 300, "long": 900, "eternal": 3600}


def query(*arguments):
    command = [ROOT / "tools/bazel", "query", "--repo_env=DISTRIBUTE_PYTHON=3.11", *arguments]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=900)


def path_of(label):
    return ROOT / label.removeprefix("//").replace(":", "/").lstrip("/")


def declared_by_bazel():
    for target in matrix.read(query(*matrix.query(["//..."]))):
        env, package = dict(target.env), target.suite.partition(":")[0]
        file = env.pop("DISTRIBUTE_TEST_FILE").removeprefix("$(rootpath ").strip(":)")
        own = {k: env.pop(f"DISTRIBUTE_TEST_{k}", None) for k in ("BACKEND", "WORKERS", "DEVICES")}
        env.pop("DISTRIBUTE_TEST_DISABLED", None)
        del env["PYTHONNOUSERSITE"]
        devices = own["DEVICES"] and int(own["DEVICES"])
        backend = backends.named(own["BACKEND"], devices=devices, simulate=True)
        facts = (backend, int(own["WORKERS"]), target.args, env, "manual" in target.tags)
        key = (path_of(f"{package}:{file}"), target.suite.partition(":")[2], target.column)
        yield key, (*facts, SECONDS[target.timeout] * target.shards)


def read_by_pytest():
    packages = query("--output=package", "//...").split()
    files = [path for package in packages for path in (ROOT / package).glob("*_test.py")]
    for column in (name + twin for name in backends.BACKENDS for twin in ("", "_tfrt")):
        options = {"backend": column, "simulate": True, "file_or_dir": []}
        config = types.SimpleNamespace(rootpath=ROOT, getoption=options.__getitem__)
        for path in files:
            for target in checkout.targets(config, path):
                if not (target.skip_reason or "").startswith("its dtensor_test has no"):
                    env = {k: v for k, v in target.env.items() if k != "PYTHONPATH"}
                    facts = (target.backend, target.workers, list(target.args), env)
                    facts += (bool(target.skip_reason), target.timeout_seconds)
                    yield (path, target.name, column), facts


def test_plain_pytest_runs_each_file_as_bazel_does():
    expected = dict(declared_by_bazel())
    assert len(expected) > 100
    assert dict(read_by_pytest()) == expected


def test_the_hint_for_each_module_is_a_library_that_has_it():
    owners = collections.defaultdict(set)
    for rule in ElementTree.fromstring(query("--output=xml", "kind(py_library, //...)")):
        package, _, name = rule.get("name").partition(":")
        for src in rule.iterfind("list[@name='srcs']/label"):
            parts = path_of(src.get("value")).relative_to(ROOT).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            owners[module].add(package if package.endswith(f"/{name}") else f"{package}:{name}")
    assert len(owners) > 100
    assert [m for m in owners if build_files.library_of(ROOT, m) not in owners[m]] == []
