"""Ports weights between files and models. See docs/porting.md.

A matcher (`by_name`, or `probe`) returns a `Matching`, whose entries say by which `steps` each
tensor of the model is made from those of the file. `files` and `formats` read and write the files
of other tools.
"""
