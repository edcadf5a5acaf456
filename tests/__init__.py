import gc

# For pytest's process and those that it starts. With the default, each would spend much of its time
# going through the frameworks' objects.
gc.set_threshold(50_000, 20)
