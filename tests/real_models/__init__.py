"""Published architectures, each written as a user of another framework would write it."""
