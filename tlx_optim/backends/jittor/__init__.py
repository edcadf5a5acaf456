"""The Jittor backend."""
