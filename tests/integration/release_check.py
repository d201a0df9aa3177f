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
    assert len({wheel.name.split("-")[1] for wheel in DIST.glob("*.whl")}) == 1


def try_out(requirement, members, torch, *options):
    """Install into a new environment, and run the members' README examples outside the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python = Path(folder, "env", "Scripts" if os.name == "nt" else "bin", "python")
        pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        if index := os.environ.get("GRADWRIGHT_TORCH_INDEX"):
            run(*pip, "--index-url", index, torch)
        run(*pip, torch, requirement, *options, cwd=folder)
        found = [path.name for path in Path(folder).glob("env/**/site-packages/gradwright/*")]
        assert sorted(set(found)) == [member.name for member in members], found
        for member in members:
            example = Path(folder, f"{member.name}_example.py")
            example.write_text(python_source(member / "README.md"), encoding="utf-8")
            run(python, example, cwd=folder, env={**os.environ, "GRADWRIGHT_ENGINE": "native"})


def main(torch):
    build()
    inspect()
    for member in MEMBERS:
        try_out(next(DIST.glob(f"gradwright_{member.name}-*.whl")), [member], torch)
    try_out(next(DIST.glob("gradwright-*.whl")), MEMBERS, torch, "--find-links", DIST)
    try_out(f"git+{ROOT.as_uri()}", MEMBERS, torch)


if __name__ == "__main__":
    main(*sys.argv[1:])
