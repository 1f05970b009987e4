"""Looks inside users' datasets, samplers and transforms, to find the random generators and stateful objects in them.

torch's loader never does this, so it must not fail or have side effects where torch's loader would work.

- `walk.py` searches everything that an object holds, and gives each object found a path. Start there.
- `references.py` lists what one object holds, one level down, without running the object's code.
- `probing.py` has forms of `getattr` and `len` that tolerate errors, and other small questions about an object.
"""
