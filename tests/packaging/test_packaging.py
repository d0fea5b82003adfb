"""What a user gets on installing. Tests marked `install` run in `make check-install`."""

import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests import ROOT

HEAVY = ("torch", "jax", "cupy", "h5py", "pyarrow", "PIL", "cv2", "ray", "rich", "sklearn")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def readme_example(project):
    text = (project / "README.md").read_text(encoding="utf-8")
    return re.search(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


def test_importing_and_loading_numpy_batches_imports_no_framework_or_extra():
    code = (
        "import sys, asyncloader as al; "
        "assert len(list(al.DataLoader([1, 2, 3], 2))) == 2; "
        "print(*sys.modules)"
    )
    modules = run(sys.executable, "-c", code, cwd=ROOT).split()
    assert "asyncloader" in modules
    assert [name for name in HEAVY if name in modules] == []


def test_importing_on_a_system_without_posix_says_what_is_needed():
    code = "import sys; sys.modules.update(resource=None, fcntl=None); import asyncloader"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: asyncloader needs a POSIX system")


def test_no_message_or_page_tells_users_to_install_the_project_from_an_index():
    """It is on none, so that command would fail or fetch a stranger's package."""
    by_name = re.compile(r"""asyncloader\\?\[|pip install( -\S+)* ['"]?asyncloader\b""")
    files = [ROOT / "README.md"]
    for folder in ("asyncloader", "benchmarks", "docs", "examples"):
        files += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".md")]
    assert [path for path in files if by_name.search(path.read_text(encoding="utf-8"))] == []


@pytest.fixture
def clone(tmp_path):
    """The last commit, without the stray files and old build output of the checkout."""
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    return tmp_path / "clone"


def install_and_run(requirement, example, folder):
    """Returns the name of the kernel that the installed package uses."""
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", requirement, cwd=folder)
    (folder / "example.py").write_text(example, encoding="utf-8")
    run(python, "-I", "example.py", cwd=folder)
    found = run(python, "-I", "-c", "import asyncloader; print(asyncloader.__file__)", cwd=folder)
    assert Path(found.strip()).is_relative_to(folder)
    code = "import asyncloader as al; print(al.DataLoader([1]).stats().kernel)"
    return run(python, "-I", "-c", code, cwd=folder).strip()


@pytest.mark.install
@pytest.mark.timeout(600)
def test_the_wheel_holds_the_whole_package_and_runs_the_readme_example(clone, tmp_path):
    sources = run("git", "ls-files", "asyncloader", cwd=clone).splitlines()
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ".", cwd=clone)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert "asyncloader/py.typed" in packed
    assert sorted(packed) == sorted([*sources, "asyncloader/_kernels/_native.abi3.so"])
    assert install_and_run(wheel, readme_example(clone), tmp_path / "user").startswith("native")


@pytest.mark.install
@pytest.mark.timeout(600)
def test_an_install_from_a_git_url_needs_no_compiler(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    url = f"git+{clone.as_uri()}"
    assert install_and_run(url, readme_example(clone), tmp_path / "user") == "NumPy"


def test_tables_load_without_pandas(tmp_path):
    """Before version 26, pyarrow imports pandas to name the dtype of a column."""
    (tmp_path / "t.csv").write_text("x,y\n1,0.5\n")
    (tmp_path / "t.jsonl").write_text('{"x": 1, "y": 0.5}')
    code = """
import pathlib, sys
class NoPandas:
    def find_spec(self, name, path, target=None):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
import asyncloader as al
for path in pathlib.Path(sys.argv[1]).iterdir():
    print(*al.datasets.open(path)[0].values())
"""
    assert run(sys.executable, "-c", code, tmp_path, cwd=ROOT).split() == ["1", "0.5"] * 2
