"""The ways to run a rule: traced once, then interpreted, mapped to a kernel or compiled."""
