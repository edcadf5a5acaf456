"""What a backend implements, and the registry that finds one."""
