"""Hatch hook that points the empty `gradwright` wheel at the five packages it was built beside.

Static `{root:uri}` dependencies would put a local path into release artefacts, and into pip's wheel
cache when it builds from a clone that it then deletes. So the reference depends on the source.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

MEMBERS = ("bridge", "engine", "jacobian", "modules", "safe")
BRIDGE_EXTRAS = ("casadi", "scipy")


class MemberDependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        sources = member_sources(Path(self.root), metadata["version"])
        metadata["dependencies"] = [f"gradwright-{name}{sources[name]}" for name in MEMBERS]
        metadata["optional-dependencies"] = {
            extra: [f"gradwright-bridge[{extra}]{sources['bridge']}"] for extra in BRIDGE_EXTRAS
        }


def member_sources(root: Path, version: str) -> dict[str, str]:
    """Return, per member, what follows its name in a requirement."""
    in_checkout = (root / "packages" / MEMBERS[0]).is_dir()
    if os.environ.get("GRADWRIGHT_RELEASE") == "1" or not in_checkout:
        return dict.fromkeys(MEMBERS, f"=={version}")
    if url := _temporary_clone_url(root):
        return {name: f" @ {url}#subdirectory=packages/{name}" for name in MEMBERS}
    return {name: f" @ {(root / 'packages' / name).as_uri()}" for name in MEMBERS}


def _temporary_clone_url(root: Path) -> str | None:
    """Return `git+ORIGIN@COMMIT` if `root` is a clone that pip made for one installation."""
    folders = (root.name, root.parent.name)
    temporary = any(
        name.startswith(("pip-req-build-", "pip-install-", "pip-wheel-", "pip-download-"))
        for name in folders
    )
    if not temporary or not (root / ".git").exists():
        return None
    origin, commit = (
        subprocess.run(
            ["git", *arguments], cwd=root, check=True, capture_output=True, text=True
        ).stdout.strip()
        for arguments in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
    )
    if Path(origin).is_absolute():
        origin = Path(origin).as_uri()
    elif "://" not in origin:  # git's user@host:path shorthand
        origin = "ssh://" + origin.replace(":", "/", 1)
    # A requirement's URL needs a host.
    return f"git+{origin.replace('file:///', 'file://localhost/', 1)}@{commit}"
