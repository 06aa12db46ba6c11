"""A real job in the terminal, with the verdict first."""

from rich.console import Console

from gpupath.report import explanation_wording as wording
from gpupath.report.terminal import print_listing, print_points, printable
from gpupath.trace.explanation import Explanation

_COLOURS = {"none": "green", "unknown": "yellow", "fault": "red"}
_ROWS = 8
_MOST_WARNINGS = 20


def print_explanation(explanation: Explanation, console: Console) -> None:
    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    diagnosis = explanation.diagnosis
    say(wording.headline(diagnosis), f"bold {_COLOURS[wording.tone(diagnosis)]}")
    say(diagnosis.summary)
    for whereabouts in wording.whereabouts(diagnosis):
        say(f"  {whereabouts}")
    if diagnosis.evidence:
        say("\nEvidence", "bold")
    for evidence in diagnosis.evidence:
        say(f"  - {evidence.shows} ({wording.place(evidence)})")
        say(f"      {evidence.text}", "dim")
    print_points("What to do", diagnosis.advice, console)
    say(f"\n{wording.scope(explanation)}", "dim")
    for listing in wording.listings(explanation, _ROWS):
        print_listing(listing, console)
    print_points("Traffic", wording.traffic_points(explanation), console)
    warnings = list(explanation.warnings[:_MOST_WARNINGS])
    if more := len(explanation.warnings) - len(warnings):
        warnings.append(f"{more:,} more are in --json.")
    print_points("Warnings", warnings, console)
