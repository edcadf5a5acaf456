"""Tests that run only in the environment that .ci/jittor-env makes."""
