"""How many of the norms in transformers' text models are found and fused. Needs no GPU and downloads nothing.

python -m benchmarks.survey [FAMILY ...]
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

from benchmarks import survey_models, survey_trace
from benchmarks.survey_count import count_norms
from benchmarks.survey_summary import Result, found, summary


def findings(family: str) -> Iterator[Result]:
    yield {"stage": "build"}
    model = survey_models.build(family)
    yield {"stage": "count", "model": type(model).__name__}
    ran = count_norms(model)
    yield {"stage": "explain", "ran": ran}
    explained = survey_trace.explained(model)
    yield {"explained": explained}
    if explained.keys() & {"error", "stopped"} or len(found(ran, explained)) < ran.total():
        yield {"stage": "trace on zeros"}
        on_zeros = survey_trace.on_zeros(model)
        yield {"on_zeros": on_zeros}
        if "error" in explained or "error" in on_zeros:
            yield {"stock_on_zeros": survey_trace.on_zeros(model, with_our_pass=False)}


def examine(family: str, results: Connection) -> None:
    """Sends each finding as it comes, so that a time-out keeps the earlier ones."""
    try:
        for finding in findings(family):
            results.send(finding)
    except Exception as error:
        results.send({"error": survey_trace.describe(error)})
    os._exit(0)


def survey(family: str, time_limit: float) -> Result:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=examine, args=(family, sender))
    start = time.monotonic()
    process.start()
    sender.close()
    result: Result = {"family": family}
    try:
        while receiver.poll(max(0.0, start + time_limit - time.monotonic())):
            result |= receiver.recv()
        result["error"] = f"not done in {time_limit:g} s"
        process.kill()
    except EOFError:
        pass
    process.join()
    if process.exitcode:
        result.setdefault("error", f"the process ended with code {process.exitcode}")
    return result | {"seconds": round(time.monotonic() - start, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", help="survey these again; by default, all that have no result yet")
    parser.add_argument("--results", type=Path, default=Path("build/survey.jsonl"))
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for each family")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    results = {each["family"]: each for each in map(json.loads, options.results.read_text().splitlines())}
    if unknown := set(options.families) - set(survey_models.FAMILIES):
        parser.error(f"transformers has no text family called {', '.join(sorted(unknown))}")

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    transformers.logging.set_verbosity_error()
    if pending := options.families or [family for family in survey_models.FAMILIES if family not in results]:
        list(findings("llama"))  # each fork inherits the imports and Inductor's patterns
        gc.freeze()  # or each would copy all the pages that the collector visits
    for family in pending:
        results[family] = result = survey(family, options.time_limit)
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(f"{family}: {result['seconds']} s", file=sys.stderr)
    print(summary(results[family] for family in options.families or results))


if __name__ == "__main__":
    main()
