"""The ways to run a traced rule on weights."""
