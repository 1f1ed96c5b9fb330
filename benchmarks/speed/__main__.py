"""python -m benchmarks.speed"""

import importlib.util
import sys

from benchmarks.speed.options import Options, parse_options
from benchmarks.speed.results import Record, compare, read_records
from benchmarks.speed.show.report import format_report


def main(argv: list[str] | None = None) -> int:
    """1 if a contender failed while measuring; one that isn't installed is only reported."""
    options = parse_options(argv)
    try:
        if options.chart and importlib.util.find_spec("matplotlib") is None:
            raise ValueError("--chart needs matplotlib: pip install -e '.[benchmark]'")
        if options.report:
            records = [record for path in options.report for record in read_records(path)]
        else:
            records = _measure(options)
        comparisons = compare(records)
        print(format_report(comparisons))
        if options.chart:
            from benchmarks.speed.show.chart import draw_chart

            draw_chart(comparisons, options.chart)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    return int(not options.report and any((record.problem or "").startswith("failed") for record in records))


def _measure(options: Options) -> list[Record]:
    if options.results:
        options.results.touch()  # Fails now rather than after the first measurement.
    from benchmarks.speed.measure import measure

    records = []
    for record in measure(options):
        records.append(record)
        if options.results:
            record.append_to(options.results)
    return records


if __name__ == "__main__":
    sys.exit(main())
