"""Kits that need no index: the real agent's wheel and the real pip, with a pointer to this environment's libraries."""

import platform
import py_compile
import sysconfig
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pip

from edgeward.kits.agent_wheel import agent_contents, write_agent_wheel
from edgeward.kits.folder import KitFolder
from tests.install.boards import VERSION

PLATFORM = f"{platform.machine()}-{VERSION}"


def write_wheel(folder, name, version, files=(), *, requires=(), tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    described = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {x}" for x in requires)]
    files = {
        **dict(files),
        f"{info}/METADATA": "\n".join(described) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for member, content in files.items():
            wheel.writestr(zipfile.ZipInfo(member), content)
    return path


@cache
def _pip_files():
    """Compiled once, since Python keeps no bytecode of what it imports from a zip file."""
    home, files = Path(pip.__file__).parent, {}
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(home.rglob("*")):
            name = path.relative_to(home.parent).as_posix()
            if path.suffix == ".py":
                unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
                compiled = py_compile.compile(str(path), f"{scratch}/one", invalidation_mode=unchecked)
                files[f"{name}c"] = Path(compiled).read_bytes()
            if path.is_file() and path.suffix != ".pyc":
                files[name] = path.read_bytes()
    return files


def make_kit(path, change=None, platforms=(PLATFORM,)):
    """`change` is a file of the agent, a text in it, and what replaces that."""
    folder, contents = KitFolder(path), agent_contents()
    if change:
        file, old, new = change
        assert old.encode() in contents[file]
        contents[file] = contents[file].replace(old.encode(), new.encode())
    folder.files.mkdir(parents=True)
    pointer = write_wheel(folder.files, "libraries", "1", {"libraries.pth": sysconfig.get_path("purelib")})
    tool = write_wheel(folder.files, "pip", pip.__version__, _pip_files())
    folder.write(dict.fromkeys(platforms, ([write_agent_wheel(folder.files, contents), pointer], [tool])))
    return folder


def toy_kit(path, platforms=("aarch64-3.10",)):
    """For the controller only: no device could run it."""
    folder = KitFolder(path)
    folder.files.mkdir(parents=True)
    folder.write(dict.fromkeys(platforms, ([write_wheel(folder.files, "edgeward_agent", "1", {path.name: ""})], [])))
    return folder
