"""`python -m benchmarks NAME [ARGUMENTS]` is `python -m benchmarks.NAME [ARGUMENTS]`."""

import ast
import runpy
import sys
from pathlib import Path


def available() -> dict[str, str]:
    """Each benchmark's first line, read without importing it and its peers."""
    here = Path(__file__).parent
    files = {path.stem: path for path in here.glob("[!_]*.py")}
    files |= {path.parent.name: path for path in here.glob("*/__main__.py")}
    sources = {name: path.read_text(encoding="utf-8") for name, path in sorted(files.items())}
    return {
        name: (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        for name, source in sources.items()
        if '__name__ == "__main__"' in source
    }


def main() -> int:
    benchmarks = available()
    name = sys.argv[1] if sys.argv[1:] else "--help"
    if name in benchmarks:
        del sys.argv[1]
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
        return 0
    print("usage: python -m benchmarks NAME [--help]\n")
    for known, summary in benchmarks.items():
        print(f"  {known:<16}{summary}")
    return 0 if name in ("-h", "--help") else 2


if __name__ == "__main__":
    sys.exit(main())
