"""From the `column` and `format` arguments of `init` to a job's `data.columns` and `data.format`."""

from collections.abc import Mapping, Sequence

from outlast.api.arguments import as_list
from outlast.errors import InputError


def columns_and_formats(
    column: Mapping[str, str | Sequence[str]], format: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the job's `data.columns` and `data.format`. A prompt of several columns becomes a format."""
    if not isinstance(column, Mapping) or not isinstance(format, Mapping):
        raise InputError("column and format map a field to its source, as in column={'prompt': 'question'}.")
    columns = {}
    formats = dict(format)
    for field, given in column.items():
        names = as_list(given)
        if not names:
            raise InputError(f"{field} names no column. Give one, or leave {field} out.")
        if field in format or (len(names) > 1 and field != "prompt"):
            raise given_twice(field)
        if len(names) == 1:
            columns[field] = names[0]
        else:
            from outlast.data.inspect.guess_prompt import labelled_lines_pattern

            formats[field] = labelled_lines_pattern(names)
    return columns, formats


def given_twice(field: str) -> InputError:
    """Return the error for a field that has more than one column or format."""
    return InputError(f"{field} is given twice. To join columns, write --format '{field}={{one}} {{other}}'.")
