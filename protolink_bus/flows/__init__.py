"""Fixed shapes of work. They are ordinary code on `Run`, and so resume, share budgets and are cancelled like any."""

from protolink_bus.flows.decisions import route_of
from protolink_bus.flows.flow import Flow
from protolink_bus.flows.graph import END, Graph
from protolink_bus.flows.parallel import Parallel
from protolink_bus.flows.pipeline import Pipeline
from protolink_bus.flows.router import Router
from protolink_bus.flows.step import Step

__all__ = ["END", "Flow", "Graph", "Parallel", "Pipeline", "Router", "Step", "route_of"]
