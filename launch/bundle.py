"""The code that is running now, as a project that a worker or an image can install."""

import contextlib
import hashlib
import io
import json
import re
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

import prm

PACKAGE = Path(prm.__file__).parent
# A link to .python-version, which makes that file part of a wheel.
PYTHON_VERSION = (PACKAGE / "launch" / "python-version").read_text().strip()
_PYPROJECT = """\
[build-system]
requires = ["setuptools>=84"]
build-backend = "setuptools.build_meta"

[tool.setuptools]
packages = ["prm"]

[project]
name = "prm"
version = "{version}"
scripts = {{ prm = "prm.__main__:start" }}
dependencies = {dependencies}

[project.optional-dependencies]
{extras}
"""


def collect_bundle_files(config_file: Path | None = None) -> dict[str, bytes]:
    """File names and contents: the package as it is on disk, what it needs, and the config."""
    dependencies, extras = _read_requirements()
    pyproject = _PYPROJECT.format(
        version=metadata.version("prm"),
        dependencies=json.dumps(dependencies),
        extras="\n".join(f"{name} = {json.dumps(needs)}" for name, needs in extras.items()),
    )
    files = {
        **_read_tree(PACKAGE, "prm"),
        "pyproject.toml": pyproject.encode(),
        "constraints.txt": _pin_versions(dependencies).encode(),
        ".python-version": f"{PYTHON_VERSION}\n".encode(),
    }
    if config_file:
        files[f"config/{config_file.name}"] = config_file.read_bytes()
    return files


def fingerprint_bundle(files: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]


def make_archive(files: dict[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def _read_tree(path: Path, name: str) -> dict[str, bytes]:
    """Follows links, as a checkout's prm/configs and prm/launch are."""
    if not path.is_dir():
        return {name: path.read_bytes()}
    files: dict[str, bytes] = {}
    for child in sorted(path.iterdir()):
        if child.name != "__pycache__" and not child.name.startswith("."):
            files |= _read_tree(child, f"{name}/{child.name}")
    return files


def _read_requirements() -> tuple[list[str], dict[str, list[str]]]:
    """The dependencies and the extras. A checkout's files may be newer than its metadata."""
    pyproject = PACKAGE.parent / "pyproject.toml"
    project = tomllib.loads(pyproject.read_text()).get("project", {}) if pyproject.exists() else {}
    if project.get("name") == "prm":
        lines = (PACKAGE.parent / "requirements.txt").read_text().splitlines()
        needs = [line.partition("#")[0].strip() for line in lines]
        return list(filter(None, needs)), project["optional-dependencies"]
    groups: dict[str, list[str]] = {"": []}
    for line in metadata.requires("prm") or []:
        optional = re.fullmatch(r'(.*?)(?:;| and) extra == "(.+)"', line)
        need, extra = optional.groups() if optional else (line, "")
        groups.setdefault(extra, []).append(need)
    return groups.pop(""), groups


def _pin_versions(dependencies: list[str]) -> str:
    """The versions installed here, so that a replacement slice resumes with the same ones."""
    pins = []
    for name in sorted({re.split(r"[^-\w.]", need)[0] for need in dependencies}):
        with contextlib.suppress(metadata.PackageNotFoundError):
            version = metadata.version(name)
            if "+" not in version and "dev" not in version:  # No index has those builds.
                pins.append(f"{name}=={version}\n")
    return "".join(pins)
