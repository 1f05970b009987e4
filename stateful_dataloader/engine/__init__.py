"""Runs a loader.

    order -> scheduler -> crew -> pool -> lane -> (batch, report) -> ledger -> user

A *lane* is one logical worker, and a *pool* hosts lanes inline, in threads or in processes. The *ledger*
changes only when a batch is delivered. Resuming, replacing a dead worker and changing the number of
workers are one operation: open these lanes from the ledger on some pool.
"""
