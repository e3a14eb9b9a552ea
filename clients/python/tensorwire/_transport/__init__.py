"""Sends HTTP requests and reads their responses.

The SDK's logic yields `effects` to one of the `drivers`, which hands each HTTP call to a transport. `interface`
declares what a transport does; `httpx_transport` and `fast_path` implement it.
"""
