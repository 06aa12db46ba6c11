"""hta_analysis.py FOLDER: HolisticTraceAnalysis's answers to the questions that `trace` answers."""

import json
import sys

from hta.trace_analysis import TraceAnalysis

if __name__ == "__main__":
    analysis = TraceAnalysis(trace_dir=sys.argv[1])
    breakdown = analysis.get_temporal_breakdown(visualize=False)
    stragglers = analysis.get_potential_stragglers(num_candidates=1, visualize=False)
    share = breakdown["non_compute_time(us)"] / breakdown["kernel_time(us)"]
    print(json.dumps({"stragglers": list(map(int, stragglers)), "exposed_share": share.median()}))
