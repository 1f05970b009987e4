"""Exact resume inside training frameworks. Import `lightning`, `accelerate` or `transformers` from here.

Each of the three needs the framework of its name. The other modules are theirs, and are not public.
"""
