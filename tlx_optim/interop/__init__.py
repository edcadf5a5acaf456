"""From a framework's own optimizer to ours, and from ours to one that its trainer accepts."""
