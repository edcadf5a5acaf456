"""Our optimizer in the form of a framework's own, and a framework's optimizer read into ours."""
