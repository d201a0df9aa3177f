"""Build every artefact into dist/ and use it as a downstream project would: `nox -s packages`."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

from tests.integration.code_blocks import ROOT, python_source

MEMBERS = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
DIST = ROOT / "dist"
LIST_INSTALLED = """
import gradwright, pkgutil
print(*(module.name for module in pkgutil.iter_modules(gradwright.__path__)))
"""


def run(*command, **options):
    print("$", *command, flush=True)
    subprocess.run(command, check=True, **options)


def build():
    shutil.rmtree(DIST, ignore_errors=True)
    release = {**os.environ, "GRADWRIGHT_RELEASE": "1"}
    for project in (ROOT, *MEMBERS):  # by default, `build` makes the wheel from the sdist
        run(sys.executable, "-m", "build", "--outdir", DIST, project, env=release)
    run(sys.executable, "-m", "twine", "check", "--strict", *DIST.iterdir())


def contents(artefact):
    if artefact.suffix == ".whl":
        with zipfile.ZipFile(artefact) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist()}
    with tarfile.open(artefact) as sdist:
        return {file.name: sdist.extractfile(file).read() for file in sdist if file.isfile()}


def inspect():
    owners = {}
    for artefact in DIST.iterdir():
        for name, data in contents(artefact).items():
            assert os.fsencode(ROOT) not in data, f"{name} in {artefact.name} holds a local path"
            if name.endswith(("METADATA", "PKG-INFO")):
                assert b" @ " not in data.partition(b"\n\n")[0], f"{name} has a direct reference"
            assert owners.setdefault(name, artefact) == artefact, f"two artefacts own {name}"
    for member in MEMBERS:
        assert f"gradwright/{member.name}/py.typed" in owners
        assert f"gradwright/{member.name}/_shared/ops/table.py" in owners
    assert len({wheel.name.split("-")[1] for wheel in DIST.glob("*.whl")}) == 1


def try_out(python, members, *arguments):
    """Install, run the members' README examples outside the checkout, and uninstall."""
    pip, folder = [python, "-m", "pip", "--quiet"], python.parents[2]
    run(*pip, "install", "--no-compile", *arguments, cwd=folder)
    found = subprocess.check_output([python, "-c", LIST_INSTALLED], cwd=folder, text=True).split()
    assert sorted(found) == [member.name for member in members], found
    for member in members:
        example = folder / f"{member.name}_example.py"
        example.write_text(python_source(member / "README.md"), encoding="utf-8")
        run(python, example, cwd=folder, env={**os.environ, "GRADWRIGHT_ENGINE": "native"})
    names = [f"gradwright-{member.name}" for member in members]
    run(*pip, "uninstall", "--yes", *names, *["gradwright"] * (members == MEMBERS))


def environment(folder, torch):
    """The Python of a new environment that has torch alone."""
    venv.create(Path(folder, "env"), with_pip=True)
    python = Path(folder, "env", "Scripts" if os.name == "nt" else "bin", "python")
    index = os.environ.get("GRADWRIGHT_TORCH_INDEX")
    run(
        python, "-m", "pip", "install", "--quiet", torch, *(["--index-url", index] if index else [])
    )
    return python


def main(torch):
    build()
    inspect()
    for member in MEMBERS:
        with tempfile.TemporaryDirectory() as folder:  # New, so that no dependency is left over.
            python = environment(folder, torch)
            for source in (
                [next(DIST.glob(f"gradwright_{member.name}-*.whl"))],
                [next(DIST.glob(f"gradwright_{member.name}-*.tar.gz"))],
                [member],
                ["--editable", member],
                [f"git+{ROOT.as_uri()}#subdirectory=packages/{member.name}"],
            ):
                try_out(python, [member], *source)
    with tempfile.TemporaryDirectory() as folder:
        python = environment(folder, torch)
        try_out(python, MEMBERS, next(DIST.glob("gradwright-*.whl")), "--find-links", DIST)
        try_out(python, MEMBERS, f"git+{ROOT.as_uri()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
