"""How many of the norms in transformers and diffusers are found and fused. Needs no GPU and downloads nothing.

python -m benchmarks.survey [GROUP | FAMILY | GROUP/FAMILY ...]

The groups are text, vision, audio and diffusion. A group resumes from the results; a family is surveyed again.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.survey.groups import GROUP_NAMES, Family, families_of, family_called
from benchmarks.survey.processes import examine_all
from benchmarks.survey.summary import Result, summary

_MOST_JOBS_BY_DEFAULT = 4  # a family that runs on zeros can take gigabytes


def read_results(path: Path) -> dict[Family, Result]:
    """The last result of each family."""
    results = map(json.loads, path.read_text().splitlines())
    return {Family(result["group"], result["family"]): result for result in results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=GROUP_NAMES, help="groups or families; by default, all groups")
    parser.add_argument("--results", type=Path, default=Path("build/survey.jsonl"))
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for each family")
    jobs = min(os.cpu_count() or 1, _MOST_JOBS_BY_DEFAULT)
    parser.add_argument("--jobs", type=int, default=jobs, help="families at a time (default: %(default)s)")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        again = [family_called(name) for name in options.names if name not in GROUP_NAMES]
        in_groups = [family for name in options.names if name in GROUP_NAMES for family in families_of(name)]
    except (LookupError, ModuleNotFoundError) as error:
        parser.error(str(error))
    chosen = list(dict.fromkeys(again + in_groups))
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    results = read_results(options.results)

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    transformers.logging.set_verbosity_error()
    pending = [family for family in chosen if family in again or family not in results]
    for result in examine_all(pending, options.jobs, options.time_limit):
        results[Family(result["group"], result["family"])] = result
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(f"{result['group']}/{result['family']}: {result['seconds']} s", file=sys.stderr)
    print(summary(results[family] for family in chosen))


if __name__ == "__main__":
    main()
