"""A pytest plugin for `make torture`: it sums the counts that passing tests give to `record_property`."""

from collections import Counter


def pytest_terminal_summary(terminalreporter):
    totals = Counter()
    for report in terminalreporter.stats.get("passed", []):
        for name, count in report.user_properties:
            totals[name] += count
    terminalreporter.section("counts")
    for name, total in sorted(totals.items()):
        terminalreporter.line(f"{total:>7,} {name}")
