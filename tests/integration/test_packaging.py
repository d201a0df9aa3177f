"""The packages stand alone, and the meta-package points at the right copies of them."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.integration.code_blocks import ROOT

NAMES = ["bridge", "engine", "jacobian", "modules", "safe"]

IMPORT_ALONE = """
import sys, torch

def state():
    return (
        torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads(),
        torch.get_rng_state().tolist(), dict(vars(torch.Tensor)), dict(vars(torch.nn.Module)),
        torch.autograd.grad, torch.autograd.backward,
    )

before = state()
__import__("gradwright." + sys.argv[1])
assert state() == before
print(*{name.split(".")[1] for name in sys.modules if name.startswith("gradwright.")})
"""


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_importing_one_package_imports_no_other_and_leaves_torch_alone(name):
    output = subprocess.check_output([sys.executable, "-c", IMPORT_ALONE, name], text=True)
    assert output.split() == [name]


def test_all_distributions_have_one_version():
    projects = [ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml")]
    versions = [re.search(r'^version = "(.+)"', path.read_text(), re.M)[1] for path in projects]
    versions += [importlib.import_module(f"gradwright.{name}").__version__ for name in NAMES]
    assert versions == versions[:1] * 11


@pytest.fixture
def member_sources(monkeypatch):
    monkeypatch.delenv("GRADWRIGHT_RELEASE", raising=False)
    spec = importlib.util.spec_from_file_location("hook", ROOT / "packages/meta_dependencies.py")
    hook = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hook)
    return hook.member_sources


def test_a_checkout_installs_its_own_packages(member_sources):
    expected = {name: f" @ {(ROOT / 'packages' / name).as_uri()}" for name in NAMES}
    assert member_sources(ROOT, "1.2") == expected


def test_a_release_and_an_sdist_pin_the_version(member_sources, tmp_path, monkeypatch):
    assert set(member_sources(tmp_path, "1.2").values()) == {"==1.2"}
    monkeypatch.setenv("GRADWRIGHT_RELEASE", "1")
    assert set(member_sources(ROOT, "1.2").values()) == {"==1.2"}


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        ("https://example.org/gradwright.git", "https://example.org/gradwright.git"),
        ("git@example.org:team/gradwright.git", "ssh://git@example.org/team/gradwright.git"),
        ("file:///srv/gradwright", "file://localhost/srv/gradwright"),
    ],
)
def test_pips_temporary_clone_points_back_at_its_commit(member_sources, tmp_path, origin, url):
    clone = tmp_path / "pip-req-build-abc"
    (clone / "packages/bridge").mkdir(parents=True)

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=clone, text=True).strip()

    git("init", "--quiet")
    git("remote", "add", "origin", origin)
    git("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message", "Start")
    expected = f" @ git+{url}@{git('rev-parse', 'HEAD')}#subdirectory=packages/safe"
    assert member_sources(clone, "1.2")["safe"] == expected
