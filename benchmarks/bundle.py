"""Carries what `hardware.py` needs to a machine that has no network.

`make` downloads the wheels, and needs uv and pip. `install` needs only Python: it makes a virtual
environment of the wheels, this checkout and the packages that the machine already has.
"""

import argparse
import platform
import re
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# No part draws a dashboard, reads a user's file, or spreads one model over several cards.
UNUSED = re.compile(r"bokeh|duckdb|nanoarrow|python-calamine|nvidia-nccl.*")
TEST_PACKAGES = ["pytest"]
NEWEST_GLIBC = 28


def name_of(requirement):
    """Return the package that a requirement names, in its normal spelling."""
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def make(folder, python, processor, has, require):
    """Download the wheels for a machine into a folder.

    `has` is a file of the packages that the machine has, with a name first on each line.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [line for line in project["dependencies"] if not UNUSED.fullmatch(name_of(line))]
    pins = resolve(wanted + TEST_PACKAGES + require, python, processor)

    lines = has.read_text("utf-8-sig").splitlines() if has else []
    present = {name_of(line) for line in lines if line[:1].isalnum()}
    missing = [
        pin for pin in pins if name_of(pin) not in present and not UNUSED.fullmatch(name_of(pin))
    ]
    download(missing, folder, python, processor)

    wheels = list(folder.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 2**20:.1f} MiB")


def resolve(requirements, python, processor):
    """Return a pin of every package that the requirements need on another machine."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-header"]
    command += ["--no-annotate", "--python-version", python, "--only-binary", ":all:"]
    command += ["--python-platform", f"{processor}-manylinux_2_{NEWEST_GLIBC}"]
    return subprocess.check_output(command, input="\n".join(requirements), text=True).split()


def download(pins, folder, python, processor):
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, NEWEST_GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, "--no-deps"]
    command += ["--only-binary=:all:", "--python-version", python, "--ignore-requires-python"]
    command += [f"--platform={tag}_{processor}" for tag in tags]
    subprocess.run([*command, *pins], check=True)


def install(folder, environment):
    """Make a virtual environment of a folder's wheels, and print the command to run in it."""
    wheels = list(folder.glob("*.whl"))
    if not wheels:
        sys.exit(f"There are no wheels in {folder}.")

    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    for wheel in wheels:  # The machine may have no pip, and these wheels need only unpacking.
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    (packages / "outside.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    print(environment / "bin/python", ROOT / "benchmarks/hardware.py")


# This is no part of the runner, since `install` runs where there is no click.
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)

    making = steps.add_parser("make")
    making.set_defaults(step=make)
    making.add_argument("folder", type=Path)
    making.add_argument("--python", default="{}.{}".format(*sys.version_info), help="the machine's")
    making.add_argument("--processor", default=platform.machine(), help="x86_64 or aarch64")
    making.add_argument("--has", type=Path, metavar="FILE", help="its `pip freeze`, to leave out")
    making.add_argument("--require", action="append", default=[], help='such as "xgboost<3.5"')

    installing = steps.add_parser("install")
    installing.set_defaults(step=install)
    installing.add_argument("folder", type=Path)
    installing.add_argument("environment", type=Path)

    options = vars(parser.parse_args())
    step = options.pop("step")
    step(**options)
