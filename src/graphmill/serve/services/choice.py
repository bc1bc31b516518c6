"""Which service answers for a predictor. Those of graph networks are loaded on demand, since they need torch."""

from graphmill.prediction.base import Predictor
from graphmill.prediction.completion.predictor import CompletionPredictor
from graphmill.prediction.kge.predictor import TriplePredictor
from graphmill.prediction.links.predictor import LinkPredictor
from graphmill.prediction.tables_only import TablesOnly
from graphmill.serve.services.base import Service, ServiceContext
from graphmill.serve.services.completion import CompletionService
from graphmill.serve.services.recommender import RecommenderService
from graphmill.serve.services.triples import TripleService
from graphmill.settings.gnn import END


def service_for(predictor: Predictor, context: ServiceContext, as_of: str | None = None) -> Service:
    if isinstance(predictor, TriplePredictor):
        return TripleService(predictor, context)
    if isinstance(predictor, CompletionPredictor):
        return CompletionService(predictor, context, None if as_of == END else as_of)
    if isinstance(predictor, LinkPredictor):
        return RecommenderService(predictor, context)
    if isinstance(predictor, TablesOnly):
        return Service(predictor, context)
    from graphmill.prediction.gnn.base import GraphPredictor
    from graphmill.serve.services.networks import graph_service

    if isinstance(predictor, GraphPredictor):
        return graph_service(predictor, context)
    from graphmill.prediction.graphs.predictor import GraphsPredictor
    from graphmill.serve.services.graphs import WholeGraphService

    if isinstance(predictor, GraphsPredictor):
        return WholeGraphService(predictor, context)
    from graphmill.prediction.auto.predictor import AutoPredictor
    from graphmill.serve.services.auto import AutoService

    assert isinstance(predictor, AutoPredictor)
    return AutoService(predictor, context, None if as_of == END else as_of)
