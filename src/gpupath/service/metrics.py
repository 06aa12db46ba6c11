"""The service's state as Prometheus metrics."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpupath.service.service import Service


def _gauge(
    name: str, meaning: str, labels: list[str], rows: Iterable[tuple[list[str], float]]
) -> Metric:
    family = GaugeMetricFamily(f"gpupath_{name}", meaning, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


class StatusCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        status = self._service.status()
        yield _gauge("jobs", "Live jobs", [], [([], len(status.jobs))])

        jobs = [([job.id, job.tenant], job) for job in status.jobs]
        for name, meaning, values in (
            ("ranks", "Its ranks", [job.ranks for _, job in jobs]),
            ("plan_epoch", "Grows with each new plan", [job.plan.epoch for _, job in jobs]),
            ("duty_ratio", "Its time in large operations", [job.duty for _, job in jobs]),
            ("sent_bytes_per_second", "As it reports", [job.sent_bytes_per_s for _, job in jobs]),
        ):
            rows = zip((labels for labels, _ in jobs), values, strict=True)
            yield _gauge(f"job_{name}", meaning, ["job_id", "tenant"], rows)

        links = status.links
        for name, meaning, shares in (
            ("load_ratio", "Its traffic over its rate", [link.load for link in links]),
            ("foreign_bytes_per_second", "Of no job", [link.foreign_bytes_per_s for link in links]),
            ("avoided", "1 if it is drained or failing", [link.state != "up" for link in links]),
        ):
            rows = zip(([link.name] for link in links), shares, strict=True)
            yield _gauge(f"link_{name}", meaning, ["link"], rows)
