"""A program that prints a workbook's rows as JSON. It has a process to itself, so that its memory can be capped.

The reader takes room for every cell between the first and the last, so two cells can ask for gigabytes.
"""

import json
import resource
import sys

import python_calamine

MOST_MEMORY = 2**30
DAMAGED = 3  # its exit code


def main(path: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if most == resource.RLIM_INFINITY or most > MOST_MEMORY:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, most))
    sheets = {}
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                sheets[name] = [(number, row) for number, row in enumerate(rows, 1) if row.count("") < len(row)]
    except (python_calamine.CalamineError, OSError) as error:
        print(error)
        sys.exit(DAMAGED)
    print(json.dumps(sheets, default=str))


if __name__ == "__main__":
    main(sys.argv[1])
