"""The Makefile selects a suitable Python, and the declared dependencies admit Colab's."""

import shutil
import subprocess
import tomllib

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

# Its environments lack h5py, and record each call of pip.
FAKE_PYTHON = """#!/bin/sh
case "$1 $2" in
  *h5py*) exit 1 ;;
  -c*) echo {version} ;;
  "-m venv") mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; echo {version} > "$3/pyvenv.cfg" ;;
  "-m pip") echo {version} >> pip.log ;;
esac
"""
# As when .python-version names a version that pyenv lacks.
BROKEN_SHIM = "#!/bin/sh\necho 'pyenv: version 3.14 is not installed' >&2\nexit 1\n"
FAKE_UV = """#!/bin/sh
[ "$1" = --version ] || "$HOME/downloads/python$5" -m venv "$6"
"""
PYENV = ".pyenv/versions/{}/bin/python"


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def add_interpreters(home, versions_by_path):
    for path, version in versions_by_path.items():
        write_executable(home / path, FAKE_PYTHON.format(version=version))


@pytest.fixture
def home(tmp_path):
    """A home directory with a clone, whose only Python is 3.15."""
    shutil.copytree(ROOT / "scripts", tmp_path / "clone/scripts")
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    add_interpreters(tmp_path, {"bin/python3": "3.15", "bin/python3.15": "3.15"})
    for tool in ("sh", "make", "cat", "cp", "dirname", "mkdir", "mktemp", "mv", "touch"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def run_make(home, *arguments):
    return subprocess.run(
        ["make", ".venv/.installed-", *arguments],
        cwd=home / "clone",
        env={"HOME": str(home), "PATH": str(home / "bin")},
        capture_output=True,
        text=True,
    )


def get_installed_versions(home):
    """The Python version of each installation so far."""
    return (home / "clone/pip.log").read_text().split()


@pytest.mark.parametrize(
    ("interpreters", "expected"),
    [
        ({"bin/python3.12": "3.12", "bin/python3.13": "3.13", "bin/python3.14": "3.14"}, "3.14"),
        ({"bin/python3.12": "3.12", "bin/python3.13": "3.13"}, "3.13"),
        ({"bin/python": "3.12"}, "3.12"),
        ({"bin/python3.13": "3.13", PYENV.format("3.14.2"): "3.14"}, "3.14"),
    ],
)
def test_the_best_interpreter_is_selected_and_installed_into_once(home, interpreters, expected):
    add_interpreters(home, interpreters)
    for _ in range(2):
        assert run_make(home).returncode == 0
    assert get_installed_versions(home) == [expected]


@pytest.mark.parametrize(("argument", "expected"), [("", "3.13"), ("python3.12", "3.12")])
def test_broken_pyenv_shims_are_bypassed(home, argument, expected):
    for name in ("python", "python3", "python3.12", "python3.13"):
        write_executable(home / "bin" / name, BROKEN_SHIM)
    add_interpreters(home, {PYENV.format(f"{x}.1"): x for x in ("3.12", "3.13", "3.15")})
    assert run_make(home, f"PYTHON={argument}").stderr == ""
    assert get_installed_versions(home) == [expected]


def test_a_requested_interpreter_is_used_and_an_unsuitable_environment_is_backed_up(home):
    add_interpreters(home, {"bin/python3.14": "3.14"})
    run_make(home, f"PYTHON={home}/bin/python3")
    run_make(home)
    assert get_installed_versions(home) == ["3.15", "3.14"]
    (backup,) = home.glob("clone/.venv-old.*/.venv/pyvenv.cfg")
    assert backup.read_text() == "3.15\n"


def test_uv_provides_a_missing_interpreter(home):
    add_interpreters(home, {"downloads/python3.14": "3.14"})
    write_executable(home / "bin/uv", FAKE_UV)
    run_make(home)
    assert get_installed_versions(home) == ["3.14"]


@pytest.mark.parametrize(
    ("argument", "expected"), [("", "Install Python 3.14"), ("missing", "PYTHON=missing must be")]
)
def test_without_an_interpreter_one_line_says_what_is_needed(home, argument, expected):
    completed = run_make(home, f"PYTHON={argument}")
    (message,) = [x for x in completed.stderr.splitlines() if not x.startswith("make")]
    assert completed.returncode != 0 and message.startswith(expected)
    assert not (home / "clone/.venv").exists()


def test_every_dependency_admits_the_version_in_colabs_constraints():
    lines = (ROOT / ".ci/colab-constraints.txt").read_text().splitlines()
    versions = dict(line.split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = list(project["dependencies"])
    for extra in ("cuda12", "cuda13", "dask", "gymnasium"):
        requirements += extras[extra]
    for requirement in map(Requirement, requirements):
        assert versions[requirement.name] in requirement.specifier, requirement
