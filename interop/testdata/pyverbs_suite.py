"""Runs the package "tests" of the working directory, and prints each test's outcome."""

import importlib
import os
import sys
import unittest
from collections.abc import Iterator


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from cases(test)
        else:
            yield test


def main() -> None:
    sys.path[:0] = [os.getcwd(), os.path.abspath("tests")]
    importlib.import_module("args_parser").parser.parse_args()
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("tests"))
    for test in cases(suite):
        result = unittest.TestResult()
        test.run(result)
        outcome = "passed"
        for _, reason in result.skipped:
            outcome = "skipped: " + " ".join(reason.split())
        for _, trace in result.errors + result.failures:
            outcome = "failed"
            print(trace)
        print("outcome", test.id(), outcome, flush=True)


if __name__ == "__main__":
    main()
