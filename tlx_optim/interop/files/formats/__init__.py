"""One module a format. Each tells keys, shapes and bytes, and none runs code from a file."""
