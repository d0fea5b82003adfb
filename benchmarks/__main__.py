"""`python -m benchmarks`: the report goes to standard output as Markdown."""

import argparse
import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from .harness import report, rounds
from .harness.case import BOUND, OURS, Settings, SetupError
from .http_server import LITSERVE
from .peers import MODULES
from .workloads import WORKLOADS

HTTP = "http"  # it measures servers, so it has a harness of its own


def parse(argv):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    libraries = [OURS, BOUND, *MODULES, LITSERVE]
    workloads = [*WORKLOADS, HTTP]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="See docs/internals/benchmark-method.md.",
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=f"{', '.join(workloads)}; all by default")
    add("--quick", action="store_true", help="a quarter of the samples and one round")
    add("--only", action="append", metavar="NAMES", help=f"some of {','.join(libraries)}")
    add("--cases", default="", metavar="TEXT", help="only the cases whose names contain this")
    add("--rounds", type=int, metavar="N", help="timed rounds, instead of each workload's own")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--cache", type=Path, metavar="FOLDER", default=cache / "asyncloader-benchmarks",
        help="for generated files, on the disk to measure (%(default)s)")  # fmt: skip
    add("--fashion-mnist", type=Path, metavar="FOLDER", default="/usr/share/datasets/fashion-mnist",
        help="holds the four .gz files (%(default)s)")  # fmt: skip
    options = parser.parse_args(argv)
    options.workloads = options.workloads or workloads
    options.only = ",".join(options.only or libraries).lower().split(",")
    for given, known in [(options.workloads, workloads), (options.only, libraries)]:
        for name in given:
            if name not in known:
                parser.error(f"{name!r} is not one of {', '.join(known)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    return options


def run(options):
    """Run the chosen workloads. Return whether every contestant gave the right output."""
    settings = Settings(options.cache, options.fashion_mnist, options.quick)
    peers = {name: MODULES[name] for name in options.only if name in MODULES}
    packages = [module.partition(".")[0] for module in peers.values()]
    if missing := [package for package in packages if not find_spec(package)]:
        raise SetupError(
            f"{', '.join(missing)} not installed: run `make bench`, or pass --only {OURS},{BOUND}"
        )
    # Declaring the cases first reports missing data before any time is spent.
    makers = [WORKLOADS[name] for name in options.workloads if name != HTTP]
    plan = [(make_cases, case) for make_cases in makers for case in make_cases(settings)]
    plan = [(make_cases, case) for make_cases, case in plan if options.cases in case.name]
    if makers and not plan:
        raise SetupError(f"no case of these workloads has {options.cases!r} in its name")
    rounds.preload([f"{__package__}.workloads", *peers.values()])

    record = {"machine": report.machine(["numpy", *packages]), "quick": options.quick, "cases": []}
    print(report.machine_markdown(record["machine"]), flush=True)

    def save(case_json):
        record["cases"].append(case_json)
        if options.json:
            options.json.write_text(json.dumps(record, indent=2) + "\n")

    correct = True
    for make_cases, case in plan:
        contestants = [c for c in case.contestants if c.library in options.only]
        if not contestants:
            continue
        count = options.rounds or (1 if options.quick else case.rounds)
        started = time.monotonic()
        results = rounds.run_case(make_cases, settings, case, contestants, count)
        print(report.case_markdown(case, results), flush=True)
        print(f"({case.name} took {time.monotonic() - started:.0f} s)\n", file=sys.stderr)
        correct &= not any(result.error for result in results.values())
        save(report.case_json(case, results))
    if HTTP in options.workloads and OURS in options.only and options.cases in HTTP:
        from .http_server import workload  # the others run without its packages

        started = time.monotonic()
        markdown, case_json = workload.run(LITSERVE in options.only, options.quick)
        print(markdown, flush=True)
        print(f"({HTTP} took {time.monotonic() - started:.0f} s)\n", file=sys.stderr)
        save(case_json)
    return correct


def main(argv=None):
    options = parse(argv)
    if sys.platform != "linux":
        sys.exit("benchmarks: Linux is needed, for /proc and posix_fadvise")
    try:
        sys.exit(0 if run(options) else "benchmarks: a contestant failed")
    except (SetupError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
