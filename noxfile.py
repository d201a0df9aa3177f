"""The project's tasks. Plain `nox` runs lint, types and the CPU tests."""

import os
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "types", "tests(cpu)"]

PROJECT = nox.project.load_toml("pyproject.toml")
MEMBERS = sorted(str(path.parent) for path in Path("packages").glob("*/pyproject.toml"))
CPU_TORCH, CUDA_TORCH = "torch==2.13.0", "torch==2.14.1"
WORKERS = str(min(4, os.cpu_count() or 1))


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


def install(session, *requirements, torch=CPU_TORCH):
    """Install torch, the five packages in editable form, and `requirements`."""
    index = os.environ.get("GRADWRIGHT_TORCH_INDEX")
    if index and torch == CPU_TORCH:
        session.install(torch, "--index-url", index)
    session.install(torch, *requirements, *(f"--editable={member}" for member in MEMBERS))
    if torch == CPU_TORCH and is_cuda_build(session):
        session.warn(
            "Only a CUDA build of torch was to be had, so the GPU is hidden. Set "
            "GRADWRIGHT_TORCH_INDEX to an index of CPU builds to get one of those."
        )
        session.env["CUDA_VISIBLE_DEVICES"] = ""


def is_cuda_build(session):
    program = "import torch; print('CUDA build:', torch.version.cuda is not None)"
    return "CUDA build: True" in (session.run("python", "-c", program, silent=True) or "")


def run_suite(session, *arguments):
    session.run("python", "-m", "gradwright.engine", "build")
    parallel = ["--numprocesses", WORKERS, "--dist", "loadfile"]
    session.run(
        "pytest", "-q", *parallel, *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"}
    )


@nox.session
def demo(session):
    """Train a classifier through all five packages."""
    install(session, *group("examples"))
    session.run("python", "-m", "gradwright.engine", "build")
    session.run("python", "docs/examples/digits.py", *session.posargs)


@nox.session
def lint(session):
    """Check the style of all Python and C++, and the layers of each package."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    roots = os.pathsep.join(f"{member}/src" for member in MEMBERS)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": roots})
    sources = [
        str(path)
        for kind in ("cpp", "h")
        for root in ("packages", "docs")
        for path in Path(root).rglob(f"*.{kind}")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources)


@nox.session
def types(session):
    """Check the source's annotations, strictly."""
    install(session, "--no-compile", *group("types"))  # mypy only reads what is installed
    session.run("mypy")


@nox.session
@nox.parametrize("build", ["cpu", "cuda"], ids=["cpu", "cuda"])
def tests(session, build):
    """Run the suite on a CPU or a CUDA build of torch. Then run a sample on a stand-in device."""
    install(session, *group("test"), torch=CPU_TORCH if build == "cpu" else CUDA_TORCH)
    if build == "cuda" and not is_cuda_build(session):
        session.error(f"{CUDA_TORCH} is not a CUDA build on this platform.")
    run_suite(session)
    if build == "cpu" and not session.posargs:
        run_suite(session, "--stand-in", "1")


@nox.session
def slow(session):
    """Run the tests that download models, compile with inductor, or soak."""
    install(session, *group("test", "pretrained"))
    # Only their rules are used, and their dependencies would replace torch.
    session.install("--no-deps", "lxt==2.1", "zennit==0.5.1")
    run_suite(session, "-m", "slow")


@nox.session
@nox.parametrize(
    ("python", "torch"),
    [("3.10", "torch==2.11.0"), ("3.13", "torch")],
    ids=["oldest", "newest"],
)
def versions(session, torch):
    """Run the suite on the oldest and the newest supported Python and torch."""
    session.install("--upgrade", torch)
    install(session, *group("test"), torch=torch)
    run_suite(session)


@nox.session
def sanitizers(session):
    """Run the engine's tests with the extension built under AddressSanitizer and UBSan (GCC)."""
    install(session, *group("test"))
    runtimes = [
        session.run("c++", f"-print-file-name={name}", external=True, silent=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    session.env.update(
        GRADWRIGHT_ENGINE="native",
        GRADWRIGHT_CXXFLAGS="-O0 -g1 -fno-omit-frame-pointer -fsanitize=address,undefined "
        "-fno-sanitize=vptr -fno-sanitize-recover=all",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python and torch keep memory until exit
        UBSAN_OPTIONS="print_stacktrace=1",
    )
    session.run("python", "-m", "gradwright.engine", "build")
    native_only = ["--ignore", "tests/engine/test_build.py", "-k", "not python"]
    session.run("pytest", "-q", "--capture=sys", "tests/engine", *native_only)


@nox.session
def packages(session):
    """Build the release artefacts into dist/, and try each in a clean environment."""
    session.install("build", "twine")
    session.run("python", "-m", "tests.integration.release_check", CPU_TORCH)


@nox.session
def bench(session):
    """Run the benchmarks, or those named after `--`. Keep the machine otherwise idle."""
    install(session, *group("bench"))
    session.install("--no-deps", "qpth")  # it asks for NumPy 1, and runs with 2
    for name in session.posargs or [
        "jacobian",
        "scale",
        "compiled",
        "tasks",
        "distributed",
        "aggregators",
        "bridge",
        "solvers",
        "modules",
        "engine",
        "safe",
        "wavefunctions",
    ]:
        session.run("python", "-m", f"tests.benchmarks.{name}")


@nox.session
def docs(session):
    """Build the manual into site/; a warning is an error."""
    session.install(*group("docs"))
    session.run("mkdocs", "build", "--strict", "--config-file", ".mkdocs.yml")
