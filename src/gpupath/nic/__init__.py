"""Acceptance tests for RDMA NICs: a health check, a search for anomalies, and isolation."""
