"""The order of a map-style pass: computed for samplers that the loader knows, pulled from any other."""

from .base import Layout, Order, layout_of
from .computed import ComputedOrder
from .pulled import PulledOrder, sampler_source

__all__ = ["ComputedOrder", "Layout", "Order", "PulledOrder", "layout_of", "sampler_source"]
