"""Check that every dependency has a wheel on each platform, so that `pip install` needs no compiler."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import click
from packaging.requirements import Requirement

PYPROJECT_FILE = Path(__file__).resolve().parents[1] / "pyproject.toml"


def _list_manylinux_tags(machine: str) -> list[str]:
    """Return requirement tag for each glibc version, because pip matches `--platform` tags literally."""
    return [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in range(17, 29))]


# Each value is (sys_platform, platform_machine, compatible wheel tags).
PLATFORMS = {
    "linux-x86": ("linux", "x86_64", _list_manylinux_tags("x86_64")),
    "linux-arm": ("linux", "aarch64", _list_manylinux_tags("aarch64")),
    "macos-x86": ("darwin", "x86_64", ["macosx_14_0_x86_64"]),
    "macos-arm": ("darwin", "arm64", ["macosx_14_0_arm64"]),
    "windows-x86": ("win32", "AMD64", ["win_amd64"]),
    "windows-arm": ("win32", "ARM64", ["win_arm64"]),
}


def list_requirements(platform: str, python: str) -> list[str]:
    """Return the dependencies on `platform`. pip would evaluate their markers for the local machine."""
    system, machine, _ = PLATFORMS[platform]
    environment = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    declared = map(Requirement, tomllib.loads(PYPROJECT_FILE.read_text())["project"]["dependencies"])
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in declared
        if not requirement.marker or requirement.marker.evaluate(environment)
    ]


def has_wheels(requirements: list[str], platform: str, python: str, directory: str) -> bool:
    """Return True if pip can download wheels that satisfy all `requirements` together."""
    command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", directory]
    command += [f"--python-version={python}", *(f"--platform={tag}" for tag in PLATFORMS[platform][2])]
    return subprocess.run([*command, *requirements], capture_output=True).returncode == 0


@click.command(help=__doc__)
@click.argument("platforms", nargs=-1, type=click.Choice(list(PLATFORMS)))
@click.option("--python", default="3.13", show_default=True)
def main(platforms: tuple[str, ...], python: str) -> None:
    has_all_wheels = True
    for platform in platforms or PLATFORMS:
        requirements = list_requirements(platform, python)
        with tempfile.TemporaryDirectory() as directory:
            if has_wheels(requirements, platform, python, directory):
                print(f"{platform}: every dependency has a wheel", flush=True)
                continue
            missing = [
                requirement
                for requirement in requirements
                if not has_wheels([requirement], platform, python, directory)
            ]
        print(f"{platform}: wheels are lacking for {', '.join(missing) or 'these versions together'}")
        has_all_wheels = False
    sys.exit(not has_all_wheels)


if __name__ == "__main__":
    main()
