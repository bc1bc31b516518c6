"""The bodies of requests and answers. The OpenAPI document is made from them, docstrings included."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Id = str | int
Ids = Annotated[list[Id], Meta(description='As they were imported. 7 and "7" are one id.')]
Version = Annotated[int | str, Meta(description="The number of a stream's version, or a digest of a run's model.")]
Unknown = Annotated[list[Id], Meta(description="The ids that `skip_unknown` passed over.")]
SkipUnknown = Annotated[bool, Meta(description="Pass over ids that are not known, instead of answering 404.")]
Type = Annotated[str | None, Meta(description="Of the ids or nodes; by default the first that /v1/model lists.")]
K = Annotated[int, Meta(ge=1, description="How many to list for each query.")]
Candidates = Annotated[list[Id] | None, Meta(description="Choose among these alone.")]
Exact = Annotated[bool, Meta(description="Never use the approximate index of a large table.")]
Similarity = Literal["cosine", "dot", "l2", "l1", "jaccard"]
At = Annotated[
    str | int | float | None,
    Meta(description="Answer from what was known at this date or number. By default it is the data's end."),
]
Features = Annotated[
    list[float] | dict[str, str | float | bool | list[float] | None] | None,
    Meta(description="A vector, or if the features were a table's columns, the values by column name."),
]


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    skip_unknown: SkipUnknown = False


class Neighbor(Struct, forbid_unknown_fields=True):
    """An edge into a new node. `features` are those of the edge, where the model reads any."""

    id: Id
    edge_type: str | None = None
    weight: Annotated[float, Meta(ge=0, le=1e30)] = 1.0
    features: Features = None


class NewNode(Struct, forbid_unknown_fields=True):
    """A node that the graph does not have. `id` only comes back in the answer; by default it is the node's position.
    `active` lists the features that are 1, in place of `features`. `neighbors` are the sources of its incoming edges.
    """

    id: Id | None = None
    features: Features = None
    active: list[Annotated[int, Meta(ge=0)]] | None = None
    neighbors: list[Id | Neighbor] = []


class Pair(Struct, forbid_unknown_fields=True):
    """Two known nodes. `features` are the edge's own, if the model was trained with any."""

    source: Id
    target: Id
    features: Features = None


class GraphNode(Struct, forbid_unknown_fields=True):
    """A node of a new graph. Its edges call it by its `id`, or without one by its position."""

    id: Id | None = None
    features: Features = None


class NewGraph(Struct, forbid_unknown_fields=True):
    """A whole graph, such as a molecule. An edge without features may be a list of its two ends."""

    nodes: list[GraphNode]
    edges: list[Pair | tuple[Id, Id]] = []
    id: Id | None = None
    features: Features = None


class Triple(Struct, forbid_unknown_fields=True):
    """The part that is left out is asked for. With all three, the triple is scored."""

    head: Id | None = None
    relation: Id | None = None
    tail: Id | None = None


class AboutNodes(Request, kw_only=True):
    ids: Ids | None = None
    nodes: list[NewNode] | None = None


class Predict(AboutNodes, kw_only=True):
    """Give one of `ids`, `nodes`, `edges` and `graphs`."""

    graphs: list[NewGraph] | None = None
    edges: list[Pair] | None = None
    at: At = None


class Explain(Request, kw_only=True):
    """Give `ids`, for a model of links `edges`, or for a knowledge graph `triples`."""

    ids: Ids | None = None
    edges: list[Pair] | None = None
    triples: list[Triple] | None = None
    at: At = None
    k: K = 10


class Embed(AboutNodes, kw_only=True):
    """Give `ids` or `nodes`."""

    type: Type = None


class Links(AboutNodes, kw_only=True):
    """Give `ids` or `nodes`. Targets to which each is linked already are left out, unless `keep_known`.
    A recommender whose links repeat keeps them, unless `exclude_known`. It takes conditions in `where`, such as
    "stock>0"."""

    k: K = 10
    candidates: Candidates = None
    keep_known: bool = False
    exclude_known: bool = False
    where: list[str] = []
    exact: Exact = False


class Similar(AboutNodes, kw_only=True):
    """Give `ids` or `nodes`. Distances are negated, so that the best score is always the highest."""

    type: Type = None
    k: K = 10
    similarity: Similarity = "cosine"
    candidates: Candidates = None
    exact: Exact = False


class Complete(Request, kw_only=True):
    """`exclude_known` leaves out the triples that the store has. `candidate_type` is a type of entity."""

    triples: list[Triple]
    k: K = 10
    candidates: Candidates = None
    candidate_type: Id | None = None
    exclude_known: bool = False
    at: At = None
    exact: Exact = False


class Suggest(Request, kw_only=True):
    """`text` is a part of an id or of a display name. Case and accents do not count."""

    text: Annotated[str, Meta(max_length=1000)] = ""
    type: Type = None
    k: K = 10


class Suggestion(Struct, omit_defaults=True):
    id: Id
    name: str | None = None


class Suggestions(Struct):
    """Those that begin with the text come first. If none holds it, they are those that are spelled most like it."""

    version: Version
    suggestions: list[Suggestion]


class Predictions(Struct, omit_defaults=True):
    """An object for each query, in order, with the columns of `predict`: `id`, `prediction`, `score` and so on."""

    version: Version
    predictions: list[dict[str, Any]]
    unknown: Unknown = []


class Explanations(Struct, omit_defaults=True):
    """An object for each id, as of `graphmill explain --id`: its prediction, `columns`, `features` and `rows`."""

    version: Version
    explanations: list[dict[str, Any]]
    unknown: Unknown = []


class Embedding(Struct):
    id: Id
    embedding: list[float]


class Embeddings(Struct, omit_defaults=True):
    version: Version
    embeddings: list[Embedding]
    unknown: Unknown = []


class Match(Struct, omit_defaults=True):
    """`name` is from the server's --names. `known` marks a triple of the store. A recommender gives a `reason`."""

    id: Id
    score: float
    name: str | None = None
    known: bool = False
    reason: str | None = None


class Ranking(Struct):
    """The best first."""

    id: Id
    matches: list[Match]


class Rankings(Struct, omit_defaults=True):
    """`exact` is false if an approximate index chose the candidates. The scores are exact either way."""

    version: Version
    exact: bool
    results: list[Ranking]
    unknown: Unknown = []


class Completion(Struct):
    """The triple as it was asked, with the best values of its missing part. A whole one has its `score` instead."""

    head: Id | None
    relation: Id | None
    tail: Id | None
    score: float | None
    matches: list[Match]


class Completions(Struct, omit_defaults=True):
    version: Version
    exact: bool
    results: list[Completion]
    unknown: Unknown = []


class TypeFacts(Struct):
    """`count` is null where it would take a pass over the graph to know. `width` is 0 until there are embeddings."""

    name: str
    count: int | None
    width: int


class IndexFacts(Struct):
    """An approximate index. `recall` is the measured share of the exact ten best that it finds, and `scanned_share`
    that of the rows which a query reads.
    """

    name: str
    state: Literal["building", "ready", "unused"]
    rows: int
    recall: float | None = None
    scanned_share: float | None = None
    build_seconds: float | None = None


class Form(Struct):
    """What a route takes on this model. `types` has, for each field of ids, the types that they may be of; the first
    is the default. `options` are the other fields that have an effect, each with its values where those are few."""

    types: dict[str, list[str]]
    options: dict[str, list[Id]]


class Description(Struct):
    """What is served. `examples` holds requests for each route that this model answers, and `forms` its fields."""

    version: Version
    name: str
    summary: str
    types: list[TypeFacts]
    edge_types: list[str]
    examples: dict[str, list[dict[str, Any]]]
    indexes: list[IndexFacts]
    limits: dict[str, int]
    forms: dict[str, Form]


class Health(Struct):
    status: Literal["ok"]
    version: Version


class Failure(Struct, omit_defaults=True):
    """`unknown` lists the ids that are not known, if that is the cause, and `nearest` those most like the first."""

    error: str
    unknown: list[Id] = []
    nearest: list[Suggestion] = []
