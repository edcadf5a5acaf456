"""Programs that run as two replicas, and report to tests/backends/test_distributed.py."""
