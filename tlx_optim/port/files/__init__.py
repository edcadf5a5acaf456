"""What the tensors in another tool's file are, and how to write such a file."""
