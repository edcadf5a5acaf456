"""Programs that run as two replicas, and report to tests/test_distributed.py."""
