"""Install the committed code outside the checkout, from a built wheel and from a git URL, and run `tenor demo`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import measured, print_table

ROOT = Path(__file__).resolve().parents[1]


def install_and_run(scratch: Path, name: str, source: object) -> list[str]:
    programs = scratch / name / "bin"
    measured(sys.executable, "-m", "venv", scratch / name)
    measured(programs / "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source)
    seconds, _, output = measured(programs / "tenor", "demo")
    print(output, file=sys.stderr)
    return [name, f"{seconds:.0f} s"]


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        measured("git", "clone", "--quiet", ROOT, scratch / "clone")
        measured(sys.executable, "-m", "build", "--outdir", scratch, scratch / "clone")
        sources = {"wheel": next(scratch.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        print_table(["Installed from", "`tenor demo`"], [install_and_run(scratch, *pair) for pair in sources.items()])
