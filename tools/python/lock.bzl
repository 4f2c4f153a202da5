"""Reads a hashed lock, as `uv pip compile` or `pip-compile` writes it."""

# The CUDA libraries find each other by relative paths, so they are installed in one folder.
_CUDA_PLUGIN = "jax_cuda13_plugin"

def normalize(name):
    return name.lower().replace("-", "_").replace(".", "_")

def parse_lock(text):
    """Returns, for each package, its `requirement` with hashes, its `version` and its `deps`.

    Args:
      text: The lock. The dependencies come from its `# via` notes.

    Returns:
      A dict of structs, by normalized name.
    """
    packages = {}
    edges = []
    name = None
    for line in text.replace("\r\n", "\n").replace("\\\n", " ").splitlines():
        words = [word for word in line.replace(",", " ").split(" ") if word]
        if not words or line[0] in "#-":
            continue
        if words[0] == "#":
            edges += [(normalize(word), name) for word in words[1:]]
            continue
        pin, separator, version = words[0].partition("==")
        if not separator or "--hash=" not in line:
            fail("A lock pins each package with == and hashes, but has the line: " + line[:80])
        name = normalize(pin.partition("[")[0])
        packages[name] = struct(requirement = line, version = version.rstrip(";"), deps = [])
    for user, used in edges:
        # jax needs its plugin only on a GPU.
        if user in packages and (user, used) != ("jax", _CUDA_PLUGIN):
            packages[user].deps.append(used)
    return packages

def _closure(packages, name):
    found = [name]
    for index in range(len(packages)):
        if index == len(found):
            break
        found += [dep for dep in packages[found[index]].deps if dep not in found]
    return found

def wheel_repository_name(python_version, package):
    return "xla_python_{}_{}".format(python_version.replace(".", ""), package)

def wheel_plan(python_version, text):
    """Returns the attributes of one repository for each package of a lock.

    Args:
      python_version: The Python that the lock is for.
      text: The lock.

    Returns:
      A list of dicts.
    """
    packages = parse_lock(text)
    plan = []
    for name in packages:
        closure = _closure(packages, name)
        installed = closure if name == _CUDA_PLUGIN else [name]
        plan.append({
            "deps": [wheel_repository_name(python_version, dep) for dep in closure if dep not in installed],
            "name": wheel_repository_name(python_version, name),
            # As pip.parse tags its packages.
            "package_tags": ["pypi_name=" + name, "pypi_version=" + packages[name].version],
            "python_version": python_version,
            "requirements": [packages[package].requirement for package in installed],
        })
    return plan
