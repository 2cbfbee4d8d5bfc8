"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

# What a column takes beside its text: a rule and two spaces.
MARGIN = 3
# A longer word is no number, and may be broken.
MAX_WORD = 24


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Every cell stays plain text, and no number is broken: columns that don't fit go into further tables, after the first."""
    console, columns = Console(markup=False, emoji=False), list(zip(header, *rows, strict=True))
    least = [min(max(map(cell_len, " ".join(cells).split()), default=1), MAX_WORD) for cells in columns]
    pages = [[0]]
    for index in range(1, len(columns)):
        if len(pages[-1]) > 1 and sum(least[shown] + MARGIN for shown in (*pages[-1], index)) >= console.width:
            pages.append([0])
        pages[-1].append(index)
    for page in pages:
        widths = {index: least[index] for index in page}
        wanted = {index: max(map(cell_len, columns[index])) for index in page}
        for _ in range(console.width - 1 - sum(widths.values()) - MARGIN * len(page)):
            if narrow := [index for index in page if widths[index] < wanted[index]]:
                widths[min(narrow, key=widths.__getitem__)] += 1
        table = Table(*(Column(header[index], overflow="fold", width=widths[index]) for index in page))
        for row in zip(*(columns[index][1:] for index in page), strict=True):
            table.add_row(*row)
        console.print(table)
