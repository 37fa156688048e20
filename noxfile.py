"""Every task of the project. Each installs what it needs; `nox --list` shows them."""

import re
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent
PLATFORMS = ["aarch64", "windows", "newest"]


def install(session, *groups):
    session.env["PYTHONUTF8"] = "1"  # which is not the default on Windows
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


def pytest(session, *options):
    # Each worker has a core, so more threads would only wait for each other.
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if sys.platform == "darwin":
        # LightGBM and XGBoost need an OpenMP library, which macOS lacks and torch brings.
        folders = Path(session.virtualenv.location).glob("lib/*/site-packages/torch/lib")
        environment["DYLD_LIBRARY_PATH"] = ":".join(map(str, folders))
    workers = ("-n", "auto", "--dist", "loadgroup")
    session.run("pytest", "-q", *workers, *options, *session.posargs, env=environment)


@nox.session
def demo(session):
    """Train on the digits through NumPy, torch and JAX."""
    install(session, "demo")
    session.run("python", "examples/digits.py", *session.posargs)


@nox.session
def tests(session):
    """Lint, check types and imports, and run the tests. With arguments, run pytest alone."""
    install(session, "test")
    if not session.posargs:
        session.run("ruff", "check")
        session.run("ruff", "format", "--check")
        session.run("mypy")
        session.run("lint-imports")
    pytest(session, "--quick-xla")


@nox.session
def oracle(session):
    """Record mpmath's results for the tests of accuracy, after a case or a reference changed."""
    install(session, "test")
    workers = ("-n", "auto", "--dist", "loadgroup")
    session.run("python", "-m", "tests.support.recorded", "--quick-xla", *workers)


@nox.session
def matrix(session):
    """Run every case on every backend, in every dtype, and the other exhaustive tests."""
    install(session, "test")
    pytest(session, "--quick-xla", "--matrix")


@nox.session
def fuzz(session):
    """Compare the kernels with the formulas on 2,000 random calls in odd layouts."""
    install(session, "test")
    session.run("python", "-m", "tests.fuzz", *session.posargs)


@nox.session
def crashes(session):
    """Run the programs that race threads, forks and exits, 25 times each in fresh processes."""
    install(session, "test")
    pytest(session, "tests/processes", "--tier", "both", "--repeats", "25")


@nox.session(python=False)
@nox.parametrize("name", PLATFORMS, ids=PLATFORMS)
def platforms(session, name):
    """Compare every loss's kernels with its formulas under qemu, under wine, or on a new Python."""

    def python(*arguments):
        session.run(f"tools/platforms/{name}.sh", "-m", *arguments, external=True)

    python("tools.platforms.compare", *["--torch"] * (name == "windows"))
    programs = ["threads_on_numpy", "threads_on_a_busy_machine", "exit_while_threads_compute"]
    programs += ["threads_on_torch" if name == "windows" else "fork_while_compiling"]
    for program in programs * 3:
        python("tests.processes.programs", program)


@nox.session(python=["3.11", "3.13"])
def python(session):
    """Run the tests on each supported Python."""
    install(session, "test")
    pytest(session, "--tier", "both")


@nox.session(python="3.11")
def lowest(session):
    """Run the tests on the lowest versions that pyproject.toml allows."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    wanted = [*PROJECT["project"]["dependencies"], *(item for extra in extras for item in extra)]
    pins = [re.sub(r"(\[.*\])?>=", "==", item) for item in wanted]
    Path(constraints := session.create_tmp(), "pins.txt").write_text("\n".join(pins))
    tools = [
        item
        for item in nox.project.dependency_groups(PROJECT, "test")
        if not item.startswith("torch==")
    ]
    session.install("-e", ".[torch]", *tools, "-c", f"{constraints}/pins.txt")
    pytest(session, "--tier", "both")


@nox.session
def adapters(session):
    """Rewrite the torch classes, the JAX functions, the porting table and the reference."""
    install(session, "test")
    session.run("python", "-m", "tools.generate_adapters")
    session.run("python", "-m", "tools.porting_table")
    session.run("python", "-m", "tools.reference")


@nox.session
def benchmark(session):
    """Time every loss on every route. Without arguments, write docs/benchmarks.md."""
    install(session, "demo")
    session.run("python", "-m", "benchmarks.cpu", *session.posargs or ["--write"])


@nox.session
def traffic(session):
    """Compile every loss for an H100 in JAX, with no GPU, and count the bytes that it moves."""
    install(session, "demo", "h100")
    environment = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
    session.run("python", "-m", "benchmarks.traffic", *session.posargs, env=environment)


@nox.session
def large(session):
    """Time the losses of large models beside their peers. `-- --memory` measures memory."""
    install(session, "large")
    session.run("python", "-m", "benchmarks.large", *session.posargs)


@nox.session
def heads(session):
    """Time a fused language model, ArcFace and sharded classes beside their peers."""
    install(session, "large", "finetune")
    session.run("python", "-m", "benchmarks.heads", *session.posargs)


@nox.session
def finetune(session):
    """Fine-tune distilgpt2 with and without fuse_head. It downloads the model, of 350 MB."""
    install(session, "finetune")
    session.run("python", "examples/finetune.py", *session.posargs)


@nox.session
def unet(session):
    """Train a small U-Net on generated masks, with MONAI's loss and with ours."""
    install(session, "large")
    session.run("python", "examples/unet.py", *session.posargs)


@nox.session
def accuracy(session):
    """Run the full sweep against mpmath, and write docs/accuracy.md."""
    install(session, "test")
    session.run("python", "-m", "tools.accuracy_table", *session.posargs)


@nox.session
def docs(session):
    """Build the documentation site into site/."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict")


@nox.session
def huge(session):
    """Check 64-bit indexing on more than 2³¹ elements. It needs about 9 GB."""
    session.install("-e", ".")
    session.run("python", "tests/manual/huge.py")


@nox.session(name="install", reuse_venv=False)
def bare_install(session):
    """Install a wheel and a git URL with no extras, and use each outside the checkout."""
    scratch = Path(session.create_tmp()).resolve()
    session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ".")
    session.chdir(scratch)
    for source in (*scratch.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        session.install(str(source))
        session.run("python", ROOT / "tests" / "manual" / "bare_install.py")
        session.run("pip", "uninstall", "--quiet", "--yes", "xploss")
