"""Rewrites the table of architectures, a row at a time. One that differs or crashes is printed, and gets no row."""

import argparse
import functools
import logging
import multiprocessing
import os
import sys
import traceback
import warnings

import torch
import transformers

from tests.models.architectures import page, tiny, verdict


def attempt(device, architecture):
    try:
        return architecture, verdict.judge(*architecture, device, in_bf16=device != "cpu")
    except Exception:
        return architecture, traceback.format_exc(limit=-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; by default all")
    parser.add_argument("--missing", action="store_true", help="only those that have no row, to go on after a stop")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu", help="cuda compares in bf16, and leaves the table as it is")
    parser.add_argument("--why", action="store_true", help="print what fails with eager attention, to mend the test")
    options = parser.parse_args()
    if unknown := set(options.types) - {kind for kind, _ in tiny.architectures()}:
        parser.error(f"Transformers {transformers.__version__} has no model of type {', '.join(unknown)}")
    if options.types and options.device == "cpu" and not page.is_of_this_version():
        parser.error("another version of Transformers made the table, so name no type, and rewrite all of it")
    if options.why:
        verdict.LOG.addHandler(logging.StreamHandler())
        verdict.LOG.setLevel(logging.INFO)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    recorded = page.read() if page.is_of_this_version() else {}
    verdicts = {x: recorded[x] for x in tiny.architectures() if x in recorded}
    wanted = [x for x in tiny.architectures() if x[0] in options.types or not options.types]
    wanted = [x for x in wanted if not (options.missing and x in verdicts)]
    faults = 0
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for architecture, result in pool.imap_unordered(functools.partial(attempt, options.device), wanted):
            print(*architecture, result, flush=True)
            verdicts.pop(architecture, None)
            if isinstance(result, str):
                faults += 1
            else:
                verdicts[architecture] = result
            if options.device == "cpu":
                page.write(verdicts)
    sys.exit(f"{faults} faults" if faults else 0)


if __name__ == "__main__":
    main()
