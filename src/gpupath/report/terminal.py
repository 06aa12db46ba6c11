"""Tables and lists, as the reports print them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.padding import Padding
from rich.segment import Segments
from rich.table import Table

_WIDEST = 160
# A log's text could otherwise move the cursor, set the title or turn a line around.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Listing:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    text_columns: int  # The rest hold numbers.
    ends_in_bars: bool = False


def printable(text: str) -> str:
    return _CONTROLS.sub("?", text)


def print_section(title: str, table: Table, console: Console) -> None:
    console.print(f"\n{title}", style="bold")
    padded = Padding(table, (0, 0, 0, 2), expand=False)
    # On a narrow screen the lines wrap, which is better than losing a column.
    wide = console.options.update_width(_WIDEST)
    console.print(Segments(console.render(padded, wide)), crop=False)


def print_listing(listing: Listing, console: Console) -> None:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for index, name in enumerate(listing.header):
        justify_left = index < listing.text_columns
        table.add_column(name, justify="left" if justify_left else "right", no_wrap=True)
    if listing.ends_in_bars:
        table.columns[-1].justify, table.columns[-1].style = "left", "cyan"
    for row in listing.rows:
        table.add_row(*map(printable, row))
    print_section(listing.title, table, console)


def print_points(title: str, points: Sequence[str], console: Console) -> None:
    if points:
        console.print(f"\n{title}", style="bold")
    for point in points:
        console.print(f"  - {printable(point)}", soft_wrap=True)
