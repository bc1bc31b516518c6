"""Which service answers for a predictor. Those of graph networks are loaded on demand, since they need torch."""

from graphmill.prediction.base import Predictor
from graphmill.prediction.kge.predictor import TriplePredictor
from graphmill.prediction.tables_only import TablesOnly
from graphmill.serve.services.base import Service, ServiceContext
from graphmill.serve.services.triples import TripleService


def service_for(predictor: Predictor, context: ServiceContext) -> Service:
    if isinstance(predictor, TriplePredictor):
        return TripleService(predictor, context)
    if isinstance(predictor, TablesOnly):
        return Service(predictor, context)
    from graphmill.prediction.gnn.base import GraphPredictor
    from graphmill.serve.services.networks import graph_service

    assert isinstance(predictor, GraphPredictor)
    return graph_service(predictor, context)
