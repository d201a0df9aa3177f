"""`python -m gradwright.engine build` compiles the extension ahead of its first use."""

import argparse
import sys

from ._backend import load_native
from ._compiler import BuildError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gradwright.engine")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the extension unless it is cached; print its path")
    parser.parse_args()
    try:
        print(load_native()[1])
    except BuildError as error:
        sys.exit(f"gradwright.engine: {error}")


if __name__ == "__main__":
    main()
