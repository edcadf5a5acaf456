"""Everything that an optimizer remembers. The `Store` owns it.

Other code may read a store freely. It has three ways to do more: `snapshot` gives the state as
plain data, `prepare_restore` loads such data, and `Store.edit` allows any other change.
"""
