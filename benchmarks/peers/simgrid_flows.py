"""Runs flow_engine.py's scenario, read from stdin, on SimGrid with plain max-min sharing."""

import json
import sys
import time

import simgrid

OPTIONS = ["network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0"]


def main() -> None:
    scenario = json.load(sys.stdin)
    flows = scenario["flows"]  # Source, destination, bytes, start and links; by start.
    engine = simgrid.Engine(["simgrid", *(f"--cfg={option}" for option in OPTIONS)])
    zone = simgrid.NetZone.create_full_zone("cluster")
    ranks = sorted({rank for flow in flows for rank in flow[:2]})
    hosts = {rank: zone.create_host(f"gpu{rank}", 1e9).seal() for rank in ranks}
    links = {
        link: zone.create_link(f"link{link}", scenario["capacity"][link]).seal()
        for link in sorted({link for flow in flows for link in flow[4]})
    }
    for src, dst, _, _, route in flows:
        hops = [simgrid.LinkInRoute(links[link]) for link in route]
        zone.add_route(hosts[src].netpoint, hosts[dst].netpoint, None, None, hops, False)
    zone.seal()

    finish_s = []

    def start_flows() -> None:
        started = []
        for src, dst, size_bytes, start_s, _ in flows:
            simgrid.this_actor.sleep_until(start_s)
            started.append(simgrid.Comm.sendto_async(hosts[src], hosts[dst], int(size_bytes)))
        for flow in started:
            flow.wait()
            finish_s.append(flow.finish_time)

    simgrid.Actor.create("starter", hosts[ranks[0]], start_flows)
    began_s = time.process_time()
    engine.run()
    print(json.dumps({"run_s": time.process_time() - began_s, "finish_s": finish_s}))


if __name__ == "__main__":
    main()
