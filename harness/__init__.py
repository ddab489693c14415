"""Servers, clusters and processes that the tests and the benchmarks both use."""
