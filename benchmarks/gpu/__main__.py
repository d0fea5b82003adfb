"""`python -m benchmarks.gpu`. It imports no package before it has said which are missing."""

import argparse
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from . import parts

NEEDED = ["aiofiles", "anyio", "cloudpickle", "ml_dtypes", "numpy", "pytest", "torch", "cupy"]
SECONDS = 460  # for everything, which leaves a little of eight minutes for cleaning up


def parse(argv):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description="See docs/guides/gpu.md.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"{', '.join(parts.PARTS)}; all by default")
    add("--simulate", action="store_true", help="use a simulated GPU")
    add("--quick", action="store_true", help="tiny sizes: a check that everything runs")
    add("--batches", type=_count, metavar="N", help="in the cached file; each is 38.5 MB")
    add("--rounds", type=_count, metavar="N", help="timed rounds")
    add("--workers", type=_count, nargs="*", default=[2], metavar="N", help="more h2d settings")
    add("--stats", action="store_true", help="print each loader's stats()")
    add("--no-tests", action="store_true", help="only the benchmarks")
    add("--no-limit", action="store_true", help="let the parts take as long as they need")
    add("--check", action="store_true", help="only check that this Python has the packages")
    add("--out", type=Path, metavar="FOLDER", default="build/gpu-report",
        help="for the report, the timeline and the log (%(default)s)")  # fmt: skip
    add("--cache", type=Path, metavar="FOLDER", default=cache / "asyncloader-benchmarks",
        help="for 15 GB of temporary files, on the disk to measure (%(default)s)")  # fmt: skip
    options = parser.parse_args(argv)
    for name in set(options.parts) - set(parts.PARTS):
        parser.error(f"there is no part {name!r}; choose from {', '.join(parts.PARTS)}")
    chosen = options.parts or parts.PARTS
    options.parts = [name for name in chosen if not (options.no_tests and name == "tests")]
    return options


def _count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def check_packages(simulate):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11.")
    missing = [name for name in NEEDED if not find_spec(name) and not (simulate and name == "cupy")]
    if missing:
        names = " ".join(missing).replace("cupy", "cupy-cuda13x")
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run: pip install {names}")


def main(argv=None):
    began, options = time.monotonic(), parse(argv)
    check_packages(options.simulate)
    if options.check:
        return
    import torch  # noqa: F401  # once, for all the parts; importing it does not start CUDA

    try:
        for folder in (options.out, options.cache):
            folder.mkdir(parents=True, exist_ok=True)
        (log := options.out / "log.txt").write_text("")
    except OSError as error:
        sys.exit(f"Cannot write there: {error}")
    (options.out / "timeline.json").unlink(missing_ok=True)
    report, failed = [], []

    def add(text):
        print(text, flush=True)
        report.append(text)
        (options.out / "report.md").write_text("\n".join(report))

    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        options.cache = Path(folder)
        heading, failure = parts.run(parts.HEADING, options, 60, log)
        if failure:
            sys.exit(f"{failure}\nTo try the report without a card, pass --simulate.")
        add(heading)
        for name in options.parts:
            part = parts.PARTS[name]
            limit = min(part.seconds, began + SECONDS - time.monotonic())
            text, failure = parts.run(part, options, None if options.no_limit else limit, log)
            if failure:
                failed.append(name)
                text += f"\n**FAILED.**\n\n```\n{failure}\n```\n"
            add(f"## {part.title}{' (simulated)' * options.simulate}\n\n{text}")
    outcome = f"These parts FAILED: {', '.join(failed)}" if failed else "Every part ran"
    add(f"{outcome}. It took {time.monotonic() - began:.0f} s. The files are in {options.out}.\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
